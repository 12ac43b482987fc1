# The other experiments of Xu and Chen (arXiv 2603.04881) on their simulated data.
# The noise on the mean gradient is sigma_n = noise_multiplier / 128.
datasets:
  patches: {kind: two_patch}
  equal-shares: {kind: two_patch, class_share: 0.5, majority_share: 0.5}
  equal-norms: {kind: two_patch, norms: [1.5, 1.5, 1.5, 1.5]}
  norm-0.25: {extends: equal-shares, norms: [0.25, 0.25, 0.25, 0.25]}
  norm-0.5: {extends: equal-shares, norms: [0.5, 0.5, 0.5, 0.5]}
  norm-1: {extends: equal-shares, norms: [1, 1, 1, 1]}
  norm-2: {extends: equal-shares, norms: [2, 2, 2, 2]}
  norm-4: {extends: equal-shares, norms: [4, 4, 4, 4]}
  turned-0: {kind: two_patch, norms: [2, 0, 2, 0], majority_share: 1, class_share: 0.5, public_records: 450}
  turned-22.5: {extends: turned-0, rotation: 22.5}
  turned-45: {extends: turned-0, rotation: 45}
  turned-67.5: {extends: turned-0, rotation: 67.5}
  turned-90: {extends: turned-0, rotation: 90}

experiments:
  # Each remedy, at sigma_n 0.1.
  main:
    dataset: patches
    workload: classification
    privacy: {noise_multiplier: 12.8, delta: 1.0e-5}
    study: remedies
    repeats: 3
  plain: {extends: main, privacy: none}
  clipping-only: {extends: plain, training: {keep_clipping: true}}
  augmentation: {extends: main, augmentation: 4}
  freeze-smallest: {extends: main, training: {freeze: smallest}}
  freeze-largest: {extends: main, training: {freeze: largest}}
  automatic: {extends: main, training: {clipping: automatic}}

  # A weak feature and a small share, each alone.
  equal-shares: {extends: main, dataset: equal-shares, study: causes}
  equal-norms: {extends: equal-shares, dataset: equal-norms}

  # Adversarial error against sqrt(steps) * sigma_n.
  steps-20-noise-1.28: {extends: main, study: attack, repeats: 1, privacy: {noise_multiplier: 1.28}, training: {steps: 20}}
  steps-80-noise-1.28: {extends: main, study: attack, repeats: 1, privacy: {noise_multiplier: 1.28}, training: {steps: 80}}
  steps-320-noise-1.28: {extends: main, study: attack, repeats: 1, privacy: {noise_multiplier: 1.28}, training: {steps: 320}}
  steps-20-noise-3.84: {extends: main, study: attack, repeats: 1, privacy: {noise_multiplier: 3.84}, training: {steps: 20}}
  steps-80-noise-3.84: {extends: main, study: attack, repeats: 1, privacy: {noise_multiplier: 3.84}, training: {steps: 80}}
  steps-320-noise-3.84: {extends: main, study: attack, repeats: 1, privacy: {noise_multiplier: 3.84}, training: {steps: 320}}
  steps-20-noise-12.8: {extends: main, study: attack, repeats: 1, privacy: {noise_multiplier: 12.8}, training: {steps: 20}}
  steps-80-noise-12.8: {extends: main, study: attack, repeats: 1, privacy: {noise_multiplier: 12.8}, training: {steps: 80}}
  steps-320-noise-12.8: {extends: main, study: attack, repeats: 1, privacy: {noise_multiplier: 12.8}, training: {steps: 320}}

  # The phase map: accuracy over feature norm and noise.
  phase-0.25-1.28:
    extends: main
    dataset: norm-0.25
    privacy: {noise_multiplier: 1.28}
    study: phase-map
    repeats: 1
    evaluation: {robustness: {records: 0}}
  phase-0.25-3.84: {extends: phase-0.25-1.28, dataset: norm-0.25, privacy: {noise_multiplier: 3.84}}
  phase-0.25-12.8: {extends: phase-0.25-1.28, dataset: norm-0.25, privacy: {noise_multiplier: 12.8}}
  phase-0.25-38.4: {extends: phase-0.25-1.28, dataset: norm-0.25, privacy: {noise_multiplier: 38.4}}
  phase-0.5-1.28: {extends: phase-0.25-1.28, dataset: norm-0.5, privacy: {noise_multiplier: 1.28}}
  phase-0.5-3.84: {extends: phase-0.25-1.28, dataset: norm-0.5, privacy: {noise_multiplier: 3.84}}
  phase-0.5-12.8: {extends: phase-0.25-1.28, dataset: norm-0.5, privacy: {noise_multiplier: 12.8}}
  phase-0.5-38.4: {extends: phase-0.25-1.28, dataset: norm-0.5, privacy: {noise_multiplier: 38.4}}
  phase-1-1.28: {extends: phase-0.25-1.28, dataset: norm-1, privacy: {noise_multiplier: 1.28}}
  phase-1-3.84: {extends: phase-0.25-1.28, dataset: norm-1, privacy: {noise_multiplier: 3.84}}
  phase-1-12.8: {extends: phase-0.25-1.28, dataset: norm-1, privacy: {noise_multiplier: 12.8}}
  phase-1-38.4: {extends: phase-0.25-1.28, dataset: norm-1, privacy: {noise_multiplier: 38.4}}
  phase-2-1.28: {extends: phase-0.25-1.28, dataset: norm-2, privacy: {noise_multiplier: 1.28}}
  phase-2-3.84: {extends: phase-0.25-1.28, dataset: norm-2, privacy: {noise_multiplier: 3.84}}
  phase-2-12.8: {extends: phase-0.25-1.28, dataset: norm-2, privacy: {noise_multiplier: 12.8}}
  phase-2-38.4: {extends: phase-0.25-1.28, dataset: norm-2, privacy: {noise_multiplier: 38.4}}
  phase-4-1.28: {extends: phase-0.25-1.28, dataset: norm-4, privacy: {noise_multiplier: 1.28}}
  phase-4-3.84: {extends: phase-0.25-1.28, dataset: norm-4, privacy: {noise_multiplier: 3.84}}
  phase-4-12.8: {extends: phase-0.25-1.28, dataset: norm-4, privacy: {noise_multiplier: 12.8}}
  phase-4-38.4: {extends: phase-0.25-1.28, dataset: norm-4, privacy: {noise_multiplier: 38.4}}

  # Public pre-training, then a short private tuning on features that have turned.
  fresh-0:
    extends: main
    dataset: turned-0
    privacy: {noise_multiplier: 3.84}
    study: rotation
    training: {steps: 20, learning_rate: 1}
    evaluation: {robustness: {records: 0}}
  pretrained-0: {extends: fresh-0, pretraining: {steps: 40, learning_rate: 10}}
  fresh-22.5: {extends: fresh-0, dataset: turned-22.5}
  pretrained-22.5: {extends: pretrained-0, dataset: turned-22.5}
  fresh-45: {extends: fresh-0, dataset: turned-45}
  pretrained-45: {extends: pretrained-0, dataset: turned-45}
  fresh-67.5: {extends: fresh-0, dataset: turned-67.5}
  pretrained-67.5: {extends: pretrained-0, dataset: turned-67.5}
  fresh-90: {extends: fresh-0, dataset: turned-90}
  pretrained-90: {extends: pretrained-0, dataset: turned-90}
