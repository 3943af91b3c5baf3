# Appendix B.1 of Koh et al. 2020.
recipe: oai/joint
grid:
  optimizer.lr: [0.00005, 0.0005, 0.005]
