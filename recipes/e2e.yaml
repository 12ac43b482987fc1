# distilgpt2 learns to describe a restaurant from a list of its facts, at epsilon 8 for each record.
# Data: the E2E NLG challenge of Novikova, Dušek and Rieser (2017), CC BY-SA 4.0.
# To try other settings, score on data/e2e/dev; a change of `test_path` does not train again.
datasets:
  e2e:
    kind: text
    path: data/e2e/train
    test_path: data/e2e/test
    input: mr
    target: ref
    population: 42000
    public: true

experiments:
  main:
    dataset: e2e
    workload: generation
    privacy: {epsilon: 8, delta: 1.0e-5}
    model: {pretrained: distilbert/distilgpt2, max_target_tokens: 64}
    training: {steps: 140, batch_size: 80, clipping: per_matrix}
    evaluation: {inputs: 630}     # all of the test set
