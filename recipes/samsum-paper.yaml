# The setting of the DP-LAC paper, for a GPU: Qwen3-4B, 1,000 clients and 200 rounds.
# The paper gives no cohort, local batch or LoRA scale, so those are ours, and untuned.
# Data: SAMSum of Gliwa et al. (2019), CC BY-NC-ND 4.0: for research only, and never to be shipped.
datasets:
  samsum:
    kind: text
    path: data/samsum/train
    test_path: data/samsum/test
    public_path: data/samsum/dev
    input: dialogue
    target: summary
    empty: skip
    public: true

experiments:
  main:
    dataset: samsum
    workload: generation
    privacy: {epsilon: 4, delta: 1.0e-5}
    study: rules
    model:
      pretrained: Qwen/Qwen3-4B
      prompt: "{input}\nSummary:"
      max_input_tokens: 768
      lora: {rank: 8, scale: 1, modules: [q_proj, v_proj]}
    federated: {clients: 1000, local_epochs: 1, local_batch_size: 8, local_learning_rate: 0.001}
    training: {steps: 200, batch_size: 100, optimizer: sgd}
    evaluation: {records: 819, inputs: 819}
  fixed: {extends: main, training: {clip_norm: 8, threshold: fixed}}
  quantile: {extends: main, training: {clip_norm: 8, threshold: quantile}}
  dp-clac: {extends: main, training: {threshold: dp_clac}}
