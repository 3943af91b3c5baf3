# A concept network, and a label head trained on the true concepts. Needs concepts.
method:
  name: independent
  head_lr: 0.01
