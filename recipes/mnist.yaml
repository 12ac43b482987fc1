# Handwritten digits at epsilon 3 for each image, with no outside data: the CNN and the scattering
# features of Tramèr and Boneh (2021).
# Data: MNIST of LeCun, Cortes and Burges.
datasets:
  mnist:
    kind: images
    path: data/mnist/train
    test_path: data/mnist/test
    shape: [28, 28]
    classes: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
    public: true

experiments:
  main:
    dataset: mnist
    workload: classification
    privacy: {epsilon: 3, delta: 1.0e-5}
    study: models
    training:
      steps: 600
      batch_size: 4096
      clip_norm: 0.1
      optimizer: sgd
      learning_rate: 4
  scattering:
    dataset: mnist
    workload: classification
    privacy: {epsilon: 3, delta: 1.0e-5}
    study: models
    model: {name: scattering}
    training: {steps: 200, batch_size: 6000}
    evaluation: {robustness: {records: 50, steps: 10}}
