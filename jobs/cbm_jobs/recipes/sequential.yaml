# A concept network, then a label head on its logits. Needs concepts.
method:
  name: sequential
  head_lr: 0.002
