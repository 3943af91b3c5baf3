# A concept bottleneck whose losses pass through towers that see the annotator. Needs concepts and privileged columns.
method:
  name: tram-cbm
  concept_weight: 0.1
