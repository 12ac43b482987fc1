# Small photographs at epsilon 3 for each image, from scattering features, with no outside data.
# Data: CIFAR-10 of Krizhevsky, Nair and Hinton.
datasets:
  cifar10:
    kind: images
    path: data/cifar10/train
    test_path: data/cifar10/test
    shape: [32, 32, 3]
    classes: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
    public: true

experiments:
  main:
    dataset: cifar10
    workload: classification
    privacy: {epsilon: 3, delta: 1.0e-5}
    study: cost-of-privacy
    model: {name: scattering}
    training: {steps: 100, batch_size: 2048, learning_rate: 0.15}
    evaluation: {robustness: {records: 50, steps: 10}}
  non-private: {extends: main, privacy: none}
  pretrained:                     # a frozen backbone that has seen ImageNet
    extends: main
    model: {name: pretrained, backbone: microsoft/resnet-18, resolution: 64}
    paid_centring: false
    evaluation: {robustness: {records: 0}}
