# The experiments of Xu and Chen (arXiv 2603.04881) on MNIST, each with a small CNN. All but the
# first use a quarter of it.
# Data: MNIST of LeCun, Cortes and Burges.
datasets:
  mnist:
    kind: images
    path: data/mnist/train
    test_path: data/mnist/test
    shape: [28, 28]
    classes: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
    public: true
    keep: 0.25
  rare-8: {extends: mnist, keep: {8: 0.1}}
  padded-0.25: {extends: mnist, padding: 0.25}
  padded-0.5: {extends: mnist, padding: 0.5}
  padded-0.75: {extends: mnist, padding: 0.75}
  turned-0: {extends: mnist, public_records: 3000}
  turned-45: {extends: turned-0, rotation: 45}
  turned-90: {extends: turned-0, rotation: 90}

experiments:
  # The digit 8 is cut to a tenth. What does it lose to clipping and to noise, and what helps?
  private:
    dataset: rare-8
    workload: classification
    privacy: {epsilon: 8, delta: 1.0e-5}
    study: rare-digit
    paired: true
    repeats: 5
    model: {width: 8}
    logit_adjustment: 0    # so that the arms show what the 8 loses; the report has other strengths
    training: {steps: 300, batch_size: 512, learning_rate: 0.02}
    evaluation: {robustness: {records: 100, steps: 10}}
  main: {extends: private, study: released, paired: false, repeats: 1}    # with secret noise
  plain: {extends: private, privacy: none}
  clipping-only: {extends: plain, training: {keep_clipping: true}}
  adjusted: {extends: private, logit_adjustment: 2}
  augmentation: {extends: private, augmentation: 4}
  freeze-smallest: {extends: private, training: {freeze: smallest}}
  freeze-largest: {extends: private, repeats: 3, training: {freeze: largest}}
  automatic: {extends: private, repeats: 3, training: {clipping: automatic}}
  larger-clip: {extends: private, repeats: 3, training: {clip_norm: 8}}

  # Accuracy over padding, which weakens the features, and noise.
  padded-0-noise-1:
    dataset: mnist
    workload: classification
    privacy: {noise_multiplier: 1, delta: 1.0e-5}
    study: padding
    paired: true
    repeats: 5
    training: {steps: 100, batch_size: 200, learning_rate: 0.01}
    evaluation: {records: 1000, robustness: {records: 200, steps: 10}, fairness: {gradient_units: 0}}
  padded-0-noise-4: {extends: padded-0-noise-1, dataset: mnist, privacy: {noise_multiplier: 4}}
  padded-0.25-noise-1: {extends: padded-0-noise-1, dataset: padded-0.25, privacy: {noise_multiplier: 1}}
  padded-0.25-noise-4: {extends: padded-0-noise-1, dataset: padded-0.25, privacy: {noise_multiplier: 4}}
  padded-0.5-noise-1: {extends: padded-0-noise-1, dataset: padded-0.5, privacy: {noise_multiplier: 1}}
  padded-0.5-noise-4: {extends: padded-0-noise-1, dataset: padded-0.5, privacy: {noise_multiplier: 4}}
  padded-0.75-noise-1: {extends: padded-0-noise-1, dataset: padded-0.75, privacy: {noise_multiplier: 1}}
  padded-0.75-noise-4: {extends: padded-0-noise-1, dataset: padded-0.75, privacy: {noise_multiplier: 4}}

  # Adversarial error against sqrt(steps) * sigma_n, under plain SGD.
  steps-50-noise-1:
    extends: padded-0-noise-1
    study: attack
    training: {steps: 50, optimizer: sgd, learning_rate: 0.4, schedule: constant, ema: 0}
  steps-50-noise-4: {extends: steps-50-noise-1, privacy: {noise_multiplier: 4}, training: {steps: 50}}
  steps-200-noise-1: {extends: steps-50-noise-1, privacy: {noise_multiplier: 1}, training: {steps: 200}}
  steps-200-noise-4: {extends: steps-50-noise-1, privacy: {noise_multiplier: 4}, training: {steps: 200}}

  # Two small effects need many pairs. Their seed is not that of the runs that showed the spread.
  unfrozen:
    extends: private
    study: freezing
    seed: 1
    repeats: 24
    evaluation: {robustness: {records: 0}, fairness: {gradient_units: 0}}
  frozen: {extends: unfrozen, training: {freeze: smallest}}
  shorter: {extends: steps-50-noise-4, study: steps, seed: 1, repeats: 40}
  longer: {extends: shorter, training: {steps: 200}}

  # Pre-training on upright public images, then a short private tuning on turned ones.
  fresh-0:
    extends: padded-0-noise-1
    dataset: turned-0
    study: rotation
    training: {steps: 40}
    evaluation: {robustness: {records: 0}}
  pretrained-0: {extends: fresh-0, pretraining: {steps: 100, learning_rate: 0.005}}
  fresh-45: {extends: fresh-0, dataset: turned-45}
  pretrained-45: {extends: pretrained-0, dataset: turned-45}
  fresh-90: {extends: fresh-0, dataset: turned-90}
  pretrained-90: {extends: pretrained-0, dataset: turned-90}

# The paper gives no figures, so each claim is of five points.
claims:
  small-group: {arm: private, control: plain, metric: group_gap, change: 0.05}
  clipping: {arm: clipping-only, control: plain, metric: group_gap, change: 0.05}
  long-tail: {arm: private, control: plain, metric: accuracy, long_tail: true, change: -0.05}
  augmentation: {arm: augmentation, control: private, metric: worst_group_accuracy, change: 0.05}
  freezing: {arm: frozen, control: unfrozen, metric: worst_group_accuracy, change: 0.05}
  adjustment: {arm: adjusted, control: private, metric: worst_group_accuracy, change: 0.05}
  padding: {arm: padded-0.75-noise-1, control: padded-0-noise-1, metric: adversarial_accuracy, change: -0.05}
  noise: {arm: steps-200-noise-4, control: steps-200-noise-1, metric: adversarial_accuracy, change: -0.05}
  steps: {arm: longer, control: shorter, metric: adversarial_accuracy, change: -0.05}
  rotation: {arm: pretrained-90, control: fresh-90, metric: accuracy, change: -0.05}
