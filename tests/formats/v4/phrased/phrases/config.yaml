model: tiny
backbone: small-cnn
precision: fastest
keep:
- spots
phrases: 72f3631ad1ea943f
answers: fbe7b4472fc0332e
data.fingerprint: afce84d49cc4e9ab
