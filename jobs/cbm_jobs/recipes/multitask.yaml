# The label and the concepts as sibling outputs. Needs concepts.
method:
  name: multitask
  concept_weight: 0.1
