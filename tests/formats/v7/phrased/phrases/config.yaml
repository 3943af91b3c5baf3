model: tiny
backbone: small-cnn
precision: fastest
keep:
- spots
phrases: 72f3631ad1ea943f
answers: fbe7b4472fc0332e
data.fingerprint: 47800c0cb4be4c7f
