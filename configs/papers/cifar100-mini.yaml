# The CPU benchmark: 20 classes of CIFAR-100 at 16×16, with our additions to CAN.
# Add data.download=true the first time, or data.path=FILE.npz.
method:
  name: can
  buffer_size: 250
  gap_weight: 0.33
  bn_weight: 0.5
  bn_momentum: 0
  alpha_current: 0.4
  feature_weight: 1
  real_distillation: 1
  head_weight: 0.5
  head_margin: 0.3
  synthesis: {width: 32, warmup_rounds: 2, rounds: 8, steps: 20, batch_size: 64, lr: 0.01, reference_steps: 10}
data:
  source: cifar100
  path: data
  image_size: 16
  classes: 20
  separate_copies: false
  augmentation: {padding: 2}
tasks: {count: 4}
federation: {sites: 5, dirichlet: 0.5, secure_sums: false, defence: none}
model: {name: cnn}
training: {rounds: 10, epochs: 2, batch_size: 64, logit_adjustment: true}
by_method:  # Scaled to this size, and tuned on a validation split: see docs/results.md.
  joint: {training: {rounds: 40}}
  ewc: {method: {penalty_weight: 5000}}
  fot: {method: {cross_entropy: all, threshold: 0.96}}
  cfed: {method: {distillation_weight: 0.3}}
  target: {method: {one_pass: true, distillation_weight: 6}}
  lander: {method: {one_pass: true, alpha_base: 1.2}}
  mfcl: {method: {replay_batch_size: 0, synthesis: {steps: 200}}}
  fedcil: {method: {gan_width: 96, gan_batch_size: 16, consolidation_steps: 0, consistency_weight: 0.1, adam_lr: 0.002}}
  af-fcl:
    method: {flow_width: 64, adam_lr: 0.003, cross_entropy: new, drift_weight: 1, distillation_weight: 3, replay_weight: 2}
  re-fed: {method: {passes: 2}}
  sr-fdil: {method: {gan_steps: 20}}
  glfc: {method: {rebuild_steps: 5, rebuild_kept: 2}}
  fedweit: {method: {adam_lr: 0.003}}
  pfeddil: {method: {match_threshold: 1, migration_weight: 0.01}}
