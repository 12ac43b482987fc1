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
  private:
    dataset: patches
    workload: classification
    privacy: {noise_multiplier: 12.8, delta: 1.0e-5}
    study: remedies
    paired: true
    repeats: 20
  main: {extends: private, study: released, paired: false, repeats: 1}    # with secret noise
  plain: {extends: private, privacy: none}
  clipping-only: {extends: plain, training: {keep_clipping: true}}
  adjusted: {extends: private, class_counts: true, logit_adjustment: 1}
  augmentation: {extends: private, augmentation: 4}
  freeze-smallest: {extends: private, training: {freeze: smallest}}
  freeze-largest: {extends: private, training: {freeze: largest}}
  automatic: {extends: private, training: {clipping: automatic}}

  # Two small effects need many pairs. Their seed is not that of the runs that showed the spread.
  unfrozen:
    extends: private
    study: freezing
    seed: 1
    repeats: 100
    evaluation: {robustness: {records: 0}, fairness: {gradient_units: 0}}
  frozen: {extends: unfrozen, training: {freeze: smallest}}
  shorter:
    extends: private
    study: steps
    seed: 1
    repeats: 60
    privacy: {noise_multiplier: 3.84}
    training: {steps: 80}
    evaluation: {fairness: {gradient_units: 0}}
  longer: {extends: shorter, training: {steps: 320}}

  # A weak feature and a small share, each alone.
  equal-shares: {extends: private, dataset: equal-shares, study: causes}
  equal-shares-plain: {extends: equal-shares, privacy: none}
  equal-norms: {extends: equal-shares, dataset: equal-norms}
  equal-norms-plain: {extends: equal-norms, privacy: none}

  # Adversarial error against sqrt(steps) * sigma_n.
  steps-20-noise-1.28: {extends: private, study: attack, repeats: 10, privacy: {noise_multiplier: 1.28}, training: {steps: 20}}
  steps-80-noise-1.28: {extends: private, study: attack, repeats: 10, privacy: {noise_multiplier: 1.28}, training: {steps: 80}}
  steps-320-noise-1.28: {extends: private, study: attack, repeats: 10, privacy: {noise_multiplier: 1.28}, training: {steps: 320}}
  steps-20-noise-3.84: {extends: private, study: attack, repeats: 10, privacy: {noise_multiplier: 3.84}, training: {steps: 20}}
  steps-80-noise-3.84: {extends: private, study: attack, repeats: 10, privacy: {noise_multiplier: 3.84}, training: {steps: 80}}
  steps-320-noise-3.84: {extends: private, study: attack, repeats: 10, privacy: {noise_multiplier: 3.84}, training: {steps: 320}}
  steps-20-noise-12.8: {extends: private, study: attack, repeats: 10, privacy: {noise_multiplier: 12.8}, training: {steps: 20}}
  steps-80-noise-12.8: {extends: private, study: attack, repeats: 10, privacy: {noise_multiplier: 12.8}, training: {steps: 80}}
  steps-320-noise-12.8: {extends: private, study: attack, repeats: 10, privacy: {noise_multiplier: 12.8}, training: {steps: 320}}

  # The phase map: accuracy over feature norm and noise.
  phase-0.25-1.28:
    extends: private
    dataset: norm-0.25
    privacy: {noise_multiplier: 1.28}
    study: phase-map
    repeats: 10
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
    extends: private
    dataset: turned-0
    privacy: {noise_multiplier: 3.84}
    study: rotation
    repeats: 5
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

# The paper gives no figures, so each claim is of five points. An abrupt drop is half of the way
# from 100% to chance, when the noise grows threefold.
claims:
  weak-feature: {arm: equal-shares, control: equal-shares-plain, metric: group_gap, change: 0.05}
  small-group: {arm: equal-norms, control: equal-norms-plain, metric: group_gap, change: 0.05}
  augmentation: {arm: augmentation, control: private, metric: worst_group_accuracy, change: 0.05}
  freezing: {arm: frozen, control: unfrozen, metric: worst_group_accuracy, change: 0.05}
  noise: {arm: steps-80-noise-12.8, control: steps-80-noise-1.28, metric: adversarial_accuracy, change: -0.05}
  steps: {arm: longer, control: shorter, metric: adversarial_accuracy, change: -0.05}
  adjustment: {arm: adjusted, control: private, metric: worst_group_accuracy, change: 0.05}
  abrupt-to-0.03: {arm: phase-1-3.84, control: phase-1-1.28, metric: accuracy, change: -0.25}
  abrupt-to-0.1: {arm: phase-1-12.8, control: phase-1-3.84, metric: accuracy, change: -0.25}
  abrupt-to-0.3: {arm: phase-1-38.4, control: phase-1-12.8, metric: accuracy, change: -0.25}
