# The experiments of Huang et al. (arXiv 2602.22610) at their own size, for a GPU: 145 trainings
# of 20,000 steps.
# Paired arms share their start, lots, masks and noise, so only `main` is released.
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
    repeats: 3
    windows: {context: 6d, horizon: 1d, stride: 1d}
    model:
      preset: paper
      scaling: {low: [0, 0, -10, -1, -1, -1, -1], high: [10, 10, 10, 1, 1, 1, 1]}    # paid for
  main:                           # the one arm with a real budget and secret noise
    extends: meter-0.05
    privacy: {epsilon: 8}
    study: released
    paired: false
    repeats: 1
  etth1-0.05:
    extends: meter-0.05
    dataset: etth1
    study: etth1
    windows: {context: 3d, stride: 1h}
    model:
      scaling:                    # public, from the training months
        mean: [7.94, 2.02, 5.08, 0.746, 2.78, 0.788, 17.1]
        deviation: [5.81, 2.09, 5.52, 1.93, 1.02, 0.63, 9.18]
  ettm1-0.05:
    extends: etth1-0.05
    dataset: ettm1
    study: ettm1
    windows: {context: 18h, horizon: 6h, stride: 15min}

  meter-0.03: {extends: meter-0.05, privacy: {noise_multiplier: 0.03}}
  meter-0.03-vanilla: {extends: meter-0.03, model: {adaln: vanilla}}
  meter-0.05-vanilla: {extends: meter-0.05, model: {adaln: vanilla}}
  meter-0.1: {extends: meter-0.05, privacy: {noise_multiplier: 0.1}}
  meter-0.1-vanilla: {extends: meter-0.1, model: {adaln: vanilla}}
  meter-0.2: {extends: meter-0.05, privacy: {noise_multiplier: 0.2}}
  meter-0.2-vanilla: {extends: meter-0.2, model: {adaln: vanilla}}
  meter-e8: {extends: meter-0.05, privacy: {epsilon: 8}}
  meter-e8-vanilla: {extends: meter-e8, model: {adaln: vanilla}}
  meter-plain: {extends: meter-0.05, privacy: none}
  meter-plain-vanilla: {extends: meter-plain, model: {adaln: vanilla}}

  etth1-0.03: {extends: etth1-0.05, privacy: {noise_multiplier: 0.03}}
  etth1-0.03-vanilla: {extends: etth1-0.03, model: {adaln: vanilla}}
  etth1-0.05-vanilla: {extends: etth1-0.05, model: {adaln: vanilla}}
  etth1-0.1: {extends: etth1-0.05, privacy: {noise_multiplier: 0.1}}
  etth1-0.1-vanilla: {extends: etth1-0.1, model: {adaln: vanilla}}
  etth1-0.2: {extends: etth1-0.05, privacy: {noise_multiplier: 0.2}}
  etth1-0.2-vanilla: {extends: etth1-0.2, model: {adaln: vanilla}}
  etth1-e8: {extends: etth1-0.05, privacy: {epsilon: 8}}
  etth1-e8-vanilla: {extends: etth1-e8, model: {adaln: vanilla}}
  etth1-plain: {extends: etth1-0.05, privacy: none}
  etth1-plain-vanilla: {extends: etth1-plain, model: {adaln: vanilla}}

  ettm1-0.03: {extends: ettm1-0.05, privacy: {noise_multiplier: 0.03}}
  ettm1-0.03-vanilla: {extends: ettm1-0.03, model: {adaln: vanilla}}
  ettm1-0.05-vanilla: {extends: ettm1-0.05, model: {adaln: vanilla}}
  ettm1-0.1: {extends: ettm1-0.05, privacy: {noise_multiplier: 0.1}}
  ettm1-0.1-vanilla: {extends: ettm1-0.1, model: {adaln: vanilla}}
  ettm1-0.2: {extends: ettm1-0.05, privacy: {noise_multiplier: 0.2}}
  ettm1-0.2-vanilla: {extends: ettm1-0.2, model: {adaln: vanilla}}
  ettm1-e8: {extends: ettm1-0.05, privacy: {epsilon: 8}}
  ettm1-e8-vanilla: {extends: ettm1-e8, model: {adaln: vanilla}}
  ettm1-plain: {extends: ettm1-0.05, privacy: none}
  ettm1-plain-vanilla: {extends: ettm1-plain, model: {adaln: vanilla}}

  # The parts, the operator and the tightness, on the meter at noise 0.05.
  condition-only: {extends: meter-0.05, model: {bounds: {gamma: none, beta: none, alpha: none}}}
  modulation-only: {extends: meter-0.05, model: {bounds: {condition: none}}}
  hard-clamp: {extends: meter-0.05, model: {bounds: {operator: hard_clamp}}}
  clamp-ste: {extends: meter-0.05, model: {bounds: {operator: clamp_ste}}}
  soft-clamp-band: {extends: meter-0.05, model: {bounds: {operator: soft_clamp_band}}}
  loose: {extends: meter-0.05, model: {bounds: {tightness: loose}}}
  tight: {extends: meter-0.05, model: {bounds: {tightness: tight}}}
  too-tight: {extends: meter-0.05, model: {bounds: {tightness: too_tight}}}

  # The clip norm, on the meter at noise 0.1.
  clip-0.5: {extends: meter-0.1, training: {clip_norm: 0.5}}
  clip-0.5-vanilla: {extends: clip-0.5, model: {adaln: vanilla}}
  clip-2: {extends: meter-0.1, training: {clip_norm: 2}}
  clip-2-vanilla: {extends: clip-2, model: {adaln: vanilla}}
