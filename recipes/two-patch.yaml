# Who pays for privacy, on the simulated data of Xu and Chen (arXiv 2603.04881): four groups, from a
# large one with a strong feature to a small one with a weak feature.
# The noise on the mean gradient is sigma_n = noise_multiplier * clip_norm / batch_size.
datasets:
  patches: {kind: two_patch}

experiments:
  main:                           # sigma_n 0.03
    dataset: patches
    workload: classification
    privacy: {noise_multiplier: 3.84, delta: 1.0e-5}
    study: groups
    repeats: 5
  plain: {extends: main, privacy: none}
  clipping-only: {extends: plain, training: {keep_clipping: true}}
  noise-0.01: {extends: main, privacy: {noise_multiplier: 1.28}}
  noise-0.1: {extends: main, privacy: {noise_multiplier: 12.8}}
  noise-0.3: {extends: main, privacy: {noise_multiplier: 38.4}}
