# A start for your own images, in train/<class>/ and optionally test/<class>/, with our additions to CAN.
# In simulation add data.path=FOLDER. Deployed sites each name their own folder.
method:
  name: can
  experts: false  # They are the sites' own models, which masks hide.
  buffer_size: 500
  gap_weight: 0.33
  bn_weight: 0.5
  bn_momentum: 0
  alpha_current: 0.4
  feature_weight: 1
  real_distillation: 1
  head_weight: 0.5
  head_margin: 0.3
  synthesis: {width: 64, warmup_rounds: 4, rounds: 16, steps: 20, batch_size: 64, lr: 0.01, reference_steps: 10}
data:
  source: folders
  image_size: 32
  # Direction, brightness or position may be what tells the classes apart, so none is erased.
  augmentation: {padding: 4, shifted: 0.5, flip: false, brightness: 0}
tasks: {count: 1}
federation: {sites: 3, dirichlet: 0.5}
model: {name: resnet18}
training: {rounds: 30, epochs: 2, batch_size: 64, logit_adjustment: true}
by_method:  # As they were tuned for cifar100-mini.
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
