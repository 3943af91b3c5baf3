# Concept probes and a sparse label head on the fixed features of init_from=RUN. Needs concepts.
method:
  name: post-hoc
