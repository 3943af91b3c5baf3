# The baseline at a constant rate, with a moving average of its weights, in which the noise of wrong labels cancels.
method:
  name: baseline
ema_decay: 0.999
schedule:
  name: constant
