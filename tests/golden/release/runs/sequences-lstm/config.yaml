# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: 2
  min_epochs: null
  max_steps: 2
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: runs/sequences-lstm
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: batchwell.models.SequenceClassifier
  init_args:
    encoder: lstm
    input_slot: tokens
    label_slot: label
    embedding_size: 3
    hidden_size: 2
    windows:
    - 3
    - 4
    num_layers: 1
    pooling: sqrt
    dropout: 0.2
    learning_rate: 0.002
    spec: null
data:
  class_path: batchwell.datamodules.SlotDataModule
  init_args:
    slots:
      tokens:
        kind: index
        dim: 12
        levels: 1
        shape: null
      label:
        kind: index
        dim: 2
        levels: 0
        shape: null
    train: data/train.jsonl
    val: data/test.jsonl
    test: data/test.jsonl
    predict: null
    max_frames: null
    length_slot: null
    pad: true
    batch_size: 6
checkpoint_every_n_steps: 500
