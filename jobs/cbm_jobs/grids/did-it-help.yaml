# Do the methods for noisy labels beat the baseline, and does the privileged information add anything?
recipe: [baseline, averaged, elr, soft-consensus-no-pi, soft-consensus, annotator-confusion, pi-dual, tram]
seeds: 3
verdict: true
