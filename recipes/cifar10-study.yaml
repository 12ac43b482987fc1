# The experiments of Xu and Chen (arXiv 2603.04881) on CIFAR-10, each with a small CNN.
# Data: CIFAR-10 of Krizhevsky, Nair and Hinton.
datasets:
  cifar10:
    kind: images
    path: data/cifar10/train
    test_path: data/cifar10/test
    shape: [32, 32, 3]
    classes: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
    public: true
  padded-0.25: {extends: cifar10, padding: 0.25}
  padded-0.5: {extends: cifar10, padding: 0.5}
  padded-0.75: {extends: cifar10, padding: 0.75}
  turned-0: {extends: cifar10, public_records: 3000}
  turned-45: {extends: turned-0, rotation: 45}
  turned-90: {extends: turned-0, rotation: 90}

experiments:
  # Accuracy over padding, which weakens the features, and noise.
  main:
    dataset: cifar10
    workload: classification
    privacy: {noise_multiplier: 1, delta: 1.0e-5}
    study: padding
    repeats: 3
    model: {width: 8}
    training: {steps: 100, batch_size: 200, learning_rate: 0.005}
    evaluation: {records: 1000, robustness: {records: 100, steps: 10}, fairness: {gradient_units: 0}}
  padded-0-noise-4: {extends: main, dataset: cifar10, privacy: {noise_multiplier: 4}}
  padded-0.25-noise-1: {extends: main, dataset: padded-0.25, privacy: {noise_multiplier: 1}}
  padded-0.25-noise-4: {extends: main, dataset: padded-0.25, privacy: {noise_multiplier: 4}}
  padded-0.5-noise-1: {extends: main, dataset: padded-0.5, privacy: {noise_multiplier: 1}}
  padded-0.5-noise-4: {extends: main, dataset: padded-0.5, privacy: {noise_multiplier: 4}}
  padded-0.75-noise-1: {extends: main, dataset: padded-0.75, privacy: {noise_multiplier: 1}}
  padded-0.75-noise-4: {extends: main, dataset: padded-0.75, privacy: {noise_multiplier: 4}}

  # Adversarial error against sqrt(steps) * sigma_n, under plain SGD.
  steps-50-noise-1:
    extends: main
    study: attack
    training: {steps: 50, optimizer: sgd, learning_rate: 0.4, schedule: constant, ema: 0}
  steps-50-noise-4: {extends: steps-50-noise-1, privacy: {noise_multiplier: 4}, training: {steps: 50}}
  steps-200-noise-1: {extends: steps-50-noise-1, privacy: {noise_multiplier: 1}, training: {steps: 200}}
  steps-200-noise-4: {extends: steps-50-noise-1, privacy: {noise_multiplier: 4}, training: {steps: 200}}

  # Pre-training on upright public images, then a short private tuning on turned ones.
  fresh-0:
    extends: main
    dataset: turned-0
    study: rotation
    training: {steps: 40}
    evaluation: {robustness: {records: 0}}
  pretrained-0: {extends: fresh-0, pretraining: {steps: 100, learning_rate: 0.005}}
  fresh-45: {extends: fresh-0, dataset: turned-45}
  pretrained-45: {extends: pretrained-0, dataset: turned-45}
  fresh-90: {extends: fresh-0, dataset: turned-90}
  pretrained-90: {extends: pretrained-0, dataset: turned-90}
