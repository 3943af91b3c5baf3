# A concept bottleneck whose two halves are trained together. Needs concepts.
method:
  name: joint
  concept_weight: 0.1
