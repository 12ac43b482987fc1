# Clothes at epsilon 3 for each image, from scattering features, with no outside data.
# Data: Fashion-MNIST of Xiao, Rasul and Vollgraf (2017), MIT licence.
datasets:
  fashion-mnist:
    kind: images
    path: data/fashion-mnist/train
    test_path: data/fashion-mnist/test
    shape: [28, 28]
    classes: [T-shirt/top, Trouser, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag, Ankle boot]
    public: true

experiments:
  main:
    dataset: fashion-mnist
    workload: classification
    privacy: {epsilon: 3, delta: 1.0e-5}
    study: cost-of-privacy
    model: {name: scattering}
    training: {steps: 100, batch_size: 2048, learning_rate: 0.15}
    evaluation: {robustness: {records: 50, steps: 10}}
  non-private: {extends: main, privacy: none}
