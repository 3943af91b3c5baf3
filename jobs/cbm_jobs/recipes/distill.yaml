# An image-only student of a teacher that has privileged information.
method:
  name: distill
