# Bounded against vanilla AdaLN-Zero (Huang et al., arXiv 2602.22610), shrunk for a CPU.
# Paired arms share their start, lots, masks and noise, so only `main` is released.
# The learning rates were tuned for both arms together, on the months before the test.
# Data: the ETT files of Zhou et al. (Informer, AAAI 2021), CC BY-ND 4.0.
datasets:
  meter:                          # simulated, with outliers in the months that are trained on
    kind: series
    path: data/meter.csv
    time: time
    values: [kwh, day_mean, change, day_sin, day_cos, week_sin, week_cos]
    aggregate: mean
    public: true
    split: {train_end: "2023-11-09", test_start: "2024-04-01"}    # 70, 15 and 15%
  etth1:
    kind: series
    path: data/ETTh1.csv*
    time: date
    values: [HUFL, HULL, MUFL, MULL, LUFL, LULL, OT]
    aggregate: mean
    public: true
    split: {train_end: "2017-06-26", test_start: "2017-10-24", test_end: "2018-02-21"}
  ettm1: {extends: etth1, path: data/ETTm1.csv*, frequency: 15min}

experiments:
  meter-0.05:
    dataset: meter
    workload: diffusion
    privacy: {noise_multiplier: 0.05, delta: 1.0e-5}
    study: meter
    paired: true
    repeats: 10
    windows: {context: 6d, horizon: 1d, stride: 1d}
    model:
      preset: paper
      width: 32
      depth: 1
      heads: 1
      prediction: v               # these three depart from the paper, so that a small model learns
      centred: true
      profile: true
      scaling: {low: [0, 0, -10, -1, -1, -1, -1], high: [10, 10, 10, 1, 1, 1, 1]}    # paid for
    training: {steps: 100, batch_size: 32, learning_rate: 0.02, ema: 0.9}
    # The claims are about RMSE, which needs no samples. CRPS would need more of both.
    evaluation: {readings: 50000, samples: 2, sampling_steps: 1}
  meter-0.05-vanilla: {extends: meter-0.05, model: {adaln: vanilla}}
  meter-e8: {extends: meter-0.05, privacy: {epsilon: 8}, training: {learning_rate: 0.01}}
  meter-e8-vanilla: {extends: meter-e8, model: {adaln: vanilla}}
  main:                           # the one arm with a real budget and secret noise
    extends: meter-e8
    study: released
    paired: false
    repeats: 1
    evaluation: {samples: 8, sampling_steps: 8}

  etth1-0.1:
    extends: meter-0.05
    dataset: etth1
    privacy: {noise_multiplier: 0.1}
    study: etth1
    windows: {context: 3d, stride: 1h}
    model:
      scaling:                    # public, from the training months
        mean: [7.94, 2.02, 5.08, 0.746, 2.78, 0.788, 17.1]
        deviation: [5.81, 2.09, 5.52, 1.93, 1.02, 0.63, 9.18]
    training: {steps: 400, learning_rate: 0.004, ema: 0.95}
    evaluation: {readings: 200000}
  etth1-0.1-vanilla: {extends: etth1-0.1, model: {adaln: vanilla}}
  etth1-e8: {extends: etth1-0.1, privacy: {epsilon: 8}}
  etth1-e8-vanilla: {extends: etth1-e8, model: {adaln: vanilla}}

  ettm1-0.1:
    extends: etth1-0.1
    dataset: ettm1
    study: ettm1
    windows: {context: 18h, horizon: 6h, stride: 15min}
    training: {steps: 100, learning_rate: 0.01, ema: 0.9}
    evaluation: {readings: 50000}
  ettm1-0.1-vanilla: {extends: ettm1-0.1, model: {adaln: vanilla}}
  ettm1-e8: {extends: ettm1-0.1, privacy: {epsilon: 8}}
  ettm1-e8-vanilla: {extends: ettm1-e8, model: {adaln: vanilla}}

  meter-plain: {extends: meter-0.05, privacy: none, training: {learning_rate: 0.005}}
  meter-plain-vanilla: {extends: meter-plain, model: {adaln: vanilla}}

  # The parts, the operator and the tightness, on the meter at noise 0.05.
  condition-only: {extends: meter-0.05, model: {bounds: {gamma: none, beta: none, alpha: none}}}
  modulation-only: {extends: meter-0.05, model: {bounds: {condition: none}}}
  hard-clamp: {extends: meter-0.05, model: {bounds: {operator: hard_clamp}}}
  clamp-ste: {extends: meter-0.05, model: {bounds: {operator: clamp_ste}}}
  soft-clamp-band: {extends: meter-0.05, model: {bounds: {operator: soft_clamp_band}}}
  loose: {extends: meter-0.05, model: {bounds: {tightness: loose}}}
  tight: {extends: meter-0.05, model: {bounds: {tightness: tight}}}
  too-tight: {extends: meter-0.05, model: {bounds: {tightness: too_tight}}}

  # The clip norm and the other noises. Their claims are large, so six pairs are enough.
  meter-0.1: {extends: meter-0.05, privacy: {noise_multiplier: 0.1}, repeats: 6}
  meter-0.1-vanilla: {extends: meter-0.1, model: {adaln: vanilla}}
  clip-0.5: {extends: meter-0.1, training: {clip_norm: 0.5}}
  clip-0.5-vanilla: {extends: clip-0.5, model: {adaln: vanilla}}
  clip-2: {extends: meter-0.1, training: {clip_norm: 2}}
  clip-2-vanilla: {extends: clip-2, model: {adaln: vanilla}}
  meter-0.03: {extends: meter-0.1, privacy: {noise_multiplier: 0.03}}
  meter-0.03-vanilla: {extends: meter-0.03, model: {adaln: vanilla}}
  # This claim is smaller. Its seed is not that of the runs that showed how many pairs it needs.
  meter-0.2: {extends: meter-0.1, privacy: {noise_multiplier: 0.2}, seed: 1, repeats: 30}
  meter-0.2-vanilla: {extends: meter-0.2, model: {adaln: vanilla}}

# Each change is the paper's. It has none at epsilon 8, so that of its headline noise stands in.
claims:
  meter-0.05: {arm: meter-0.05, control: meter-0.05-vanilla, metric: rmse, change: -25%}
  meter-0.05-gaps: {arm: meter-0.05, control: meter-0.05-vanilla, metric: gaps_rmse, change: -42%}
  meter-e8: {arm: meter-e8, control: meter-e8-vanilla, metric: rmse, change: -25%}
  meter-e8-gaps: {arm: meter-e8, control: meter-e8-vanilla, metric: gaps_rmse, change: -42%}
  etth1-0.1: {arm: etth1-0.1, control: etth1-0.1-vanilla, metric: rmse, change: -29%}
  etth1-0.1-gaps: {arm: etth1-0.1, control: etth1-0.1-vanilla, metric: gaps_rmse, change: -28%}
  etth1-e8: {arm: etth1-e8, control: etth1-e8-vanilla, metric: rmse, change: -29%}
  etth1-e8-gaps: {arm: etth1-e8, control: etth1-e8-vanilla, metric: gaps_rmse, change: -28%}
  ettm1-0.1: {arm: ettm1-0.1, control: ettm1-0.1-vanilla, metric: rmse, change: -30%}
  ettm1-0.1-gaps: {arm: ettm1-0.1, control: ettm1-0.1-vanilla, metric: gaps_rmse, change: -28%}
  ettm1-e8: {arm: ettm1-e8, control: ettm1-e8-vanilla, metric: rmse, change: -30%}
  ettm1-e8-gaps: {arm: ettm1-e8, control: ettm1-e8-vanilla, metric: gaps_rmse, change: -28%}
  meter-0.03: {arm: meter-0.03, control: meter-0.03-vanilla, metric: rmse, change: -47%}
  meter-0.1: {arm: meter-0.1, control: meter-0.1-vanilla, metric: rmse, change: -59%}
  meter-0.2: {arm: meter-0.2, control: meter-0.2-vanilla, metric: rmse, change: -23%}
  clip-0.5: {arm: clip-0.5, control: clip-0.5-vanilla, metric: rmse, change: -58%}
  clip-2: {arm: clip-2, control: clip-2-vanilla, metric: rmse, change: -67%}

  shorter-tail:
    {arm: meter-0.05, control: meter-0.05-vanilla, metric: conditioning_norm_p99, change: -11%}
  shorter-tail-plain:
    {arm: meter-plain, control: meter-plain-vanilla, metric: conditioning_norm_p99, change: -71%}

  both-over-condition: {arm: meter-0.05, control: condition-only, metric: rmse, change: -17%}
  both-over-modulation: {arm: meter-0.05, control: modulation-only, metric: rmse, change: -15%}
  tanh-over-hard: {arm: meter-0.05, control: hard-clamp, metric: rmse, change: -6.4%}
  tanh-over-ste: {arm: meter-0.05, control: clamp-ste, metric: rmse, change: -9.4%}
  band-over-hard: {arm: soft-clamp-band, control: hard-clamp, metric: rmse, change: -6%}
  medium-over-loose: {arm: meter-0.05, control: loose, metric: rmse, change: -6.4%}
  medium-over-tight: {arm: meter-0.05, control: tight, metric: rmse, change: -4.1%}
  medium-over-too-tight: {arm: meter-0.05, control: too-tight, metric: rmse, change: -25%}

  # The paper denies these two, so it is right where they are absent, or where the cost is reversed.
  cost-without-privacy: {arm: meter-plain, control: meter-plain-vanilla, metric: rmse, change: 10%}
  fewer-clipped: {arm: meter-0.05, control: meter-0.05-vanilla, metric: clip_rate, change: -0.1}
