# The study of the recipe `adaln` on one real household, MAC000002.
# Paired arms share their start, lots, masks and noise, so only `main` is released.
# Data: UK Power Networks, Low Carbon London.
datasets:
  home:
    kind: series
    path: data/MAC000002_long.csv*
    time: DateTime
    values: [KWH/hh (per half hour)]
    frequency: 1h
    aggregate: sum
    public: true
    split: {train_end: "2013-08-01", test_start: "2013-11-01"}    # validated on the months between

experiments:
  home-0.05:
    dataset: home
    workload: diffusion
    privacy: {noise_multiplier: 0.05, delta: 1.0e-5}
    study: home
    paired: true
    repeats: 10
    windows: {context: 6d, horizon: 1d, stride: 1h}
    model:
      preset: paper
      width: 32
      depth: 1
      heads: 1
      prediction: v               # these three depart from the paper, so that a small model learns
      centred: true
      profile: true
      scaling: {mean: [0.491], deviation: [0.424]}    # public, from the training months
    training: {steps: 400, batch_size: 32, learning_rate: 0.002, ema: 0.95}
    # The claims are about RMSE, which needs no samples. CRPS would need more of both.
    evaluation: {readings: 60000, samples: 2, sampling_steps: 1}
  home-0.05-vanilla: {extends: home-0.05, model: {adaln: vanilla}}
  home-e8: {extends: home-0.05, privacy: {epsilon: 8}}
  home-e8-vanilla: {extends: home-e8, model: {adaln: vanilla}}
  main:                           # the one arm with a real budget and secret noise
    extends: home-e8
    study: released
    paired: false
    repeats: 1
    evaluation: {samples: 8, sampling_steps: 8}

# Each change is that of the paper's own meter, at noise 0.05.
claims:
  home-0.05: {arm: home-0.05, control: home-0.05-vanilla, metric: rmse, change: -25%}
  home-0.05-gaps: {arm: home-0.05, control: home-0.05-vanilla, metric: gaps_rmse, change: -42%}
  home-e8: {arm: home-e8, control: home-e8-vanilla, metric: rmse, change: -25%}
  home-e8-gaps: {arm: home-e8, control: home-e8-vanilla, metric: gaps_rmse, change: -42%}
