# Early-learning regularisation: each image's earlier predictions hold the network back from memorising its label.
method:
  name: elr
