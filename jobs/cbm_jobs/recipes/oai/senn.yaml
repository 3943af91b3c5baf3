# Appendix B.5: the four grades are classes in training. It gives no loss weights, so ours are the defaults.
method: {name: senn, concepts: 10, grades: 4}
batch_size: 4
