"""The jobs that find wrong labels and act on them: `audit`, `consensus` and `clean`.

`cbm_core.label_noise` has the statistics, and explains the words answer, item, judge, score and verdict.
"""
