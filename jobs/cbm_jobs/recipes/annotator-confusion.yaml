# Learns each annotator's confusions beside the network. Needs privileged columns.
method:
  name: annotator-confusion
