# A concept embedding model that is trained to be corrected, and learns what to ask. Needs concepts.
method:
  name: intcem
  concept_weight: 0.1
