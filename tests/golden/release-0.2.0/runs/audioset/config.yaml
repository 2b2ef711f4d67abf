# The settings of this run, written by batchwell fit. Checksum: 154885ef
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
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: batchwell.models.VideoClassifier
  init_args:
    encoder: attention
    embedding_size: 512
    lstm_size: 1024
    hidden_sizes:
    - 6
    - 6
    num_clusters: null
    expansion: 2
    num_groups: 8
    num_experts: 2
    dropout: 0.5
    mixup: 1.0
    prior: null
    eigen_file: null
    start_from: null
    optimizer: adamw
    learning_rate: 0.001
    schedule: cosine
    lr_decay: 0.1
    decay_every_steps: null
    decay_at_epochs: null
    weight_decay: 0.0
    classifier_weight_decay: null
    top_k: 2
    spec: null
data:
  class_path: batchwell.datamodules.AudioSetDataModule
  init_args:
    data_dir: data/audioset
    train_files: bal_train
    val_files: null
    val_share: 0.2
    test_files: eval
    predict_files: eval
    batch_size: 4
    classes:
    - 0
    - 1
    - 2
checkpoint_every_n_steps: 500
tensorboard: false
