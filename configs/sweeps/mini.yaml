title: Every method on cifar100-mini
base: cifar100-mini
common: {data.calibration: 0}  # Every image trains.
seeds: [0, 1, 2]
figures: [final_accuracy, average_accuracy, forgetting, final_task_id_accuracy, seconds, megabytes]
methods:
  finetune: {method.name: finetune}
  joint: {method.name: joint}
  closed-form: {method.name: closed-form}
  ewc: {method.name: ewc}
  lwf: {method.name: lwf, method.distillation_weight: 6}
  fedweit: {method.name: fedweit}
  target: {method.name: target}
  lander: {method.name: lander}
  can: {method.name: can}
  can-plus: {method.name: can-plus}
  cache: {method.name: cache}
  re-fed: {method.name: re-fed}
  sr-fdil: {method.name: sr-fdil}
  glfc: {method.name: glfc}
  fot: {method.name: fot}
  cfed: {method.name: cfed}
  mfcl: {method.name: mfcl}
  af-fcl: {method.name: af-fcl}
  fedcil: {method.name: fedcil}
  pfeddil: {method.name: pfeddil}
  no-experts: {method.experts: false}
  no-budgets: {method.adaptive_budgets: false}
  neither: {method.experts: false, method.adaptive_budgets: false}
  plain:
    method.replay_views: 0
    training: {channels_last: false, fused: false, fold_batch_norm: false, precision: float32}
