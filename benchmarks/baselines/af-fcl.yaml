# The tasks of fedcil.yaml, in more rounds of fewer steps.
base: fedcil.yaml
training: {rounds: 10, epochs: 4, batch_size: 64}
by_method:
  af-fcl: {method: {flow_width: 64, adam_lr: 0.002, old_flow_weight: 0.4, distillation_weight: 1.5}}
