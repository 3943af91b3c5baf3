# A concept embedding model: a bottleneck with a pair of vectors for each concept. Needs concepts.
method:
  name: cem
  concept_weight: 0.1
