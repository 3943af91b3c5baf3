method: {name: distill-no-pi, temperature: 3, distill_weight: 0.5}
