# τ and λ, from appendix D.2 of Collier et al. 2022. It also fits recipe=distilled-tram.
recipe: distill
grid:
  method.temperature: [1, 2, 3, 4]
  method.distill_weight: [0, 0.25, 0.5, 0.75, 1]
