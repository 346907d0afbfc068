# The last release's examples, written by record.py. Do not edit them.
"README-1.sh": |
  make demo    # installs into .venv, trains a convnet on digits, and serves the dashboard
  make test    # ruff, mypy, import-linter and pytest
"README-2.py": |
  import normlab

  report = normlab.diagnose(model, train_loader, val_loader)
  print(report)  # error: stale_statistics at layer 1 … It costs 17.6 points of accuracy …
  model = report.repaired()
"README-3.sh": |
  normlab datasets add penguins.csv --label species    # or a workbook, Parquet, JSON, .npz, a folder of images
  normlab compare penguins                             # tunes every norm on your data, and recommends one
  normlab predict 41 new.csv --output species.csv
"README-4.sh": |
  api=http://127.0.0.1:8000/api/v1
  run=$(curl -sS $api/experiments -H 'Content-Type: application/yaml' --data-binary '
  dataset: digits
  network: {preset: {type: convnet}, norm: {type: batch_norm}}
  training: {epochs: 10}
  ' | python3 -c 'import json, sys; print(json.load(sys.stdin)["runs"][0]["id"])')

  curl -sSN $api/runs/$run/events | tail -n 2    # follows the run to its end
  curl -sS $api/runs/$run/diagnosis
  curl -sSO $api/runs/$run/checkpoints/recommended/model.pt2
"README-5.py": |
  import torch

  model = torch.export.load("model.pt2").module()
  logits = model(torch.zeros(1, 1, 8, 8))
"README-6.py": |
  import normlab_kernels

  model = normlab_kernels.convert(model, fuse=True)  # optional: normlab's own kernels for the norms

  with normlab.track(model, name="unet", parameters={"lr": 3e-3}) as run:
      for step, (x, y) in enumerate(batches, 1):
          ...
          run.log({"train/loss": loss}, step=step)
      run.diagnose(train_loader, val_loader)
      run.save()
"architecture-1.py": |
  @NORMS.register
  class LocalResponseNorm(BaseNorm):
      """Divides each value by the size of its neighbouring channels."""

      type: Literal["local_response_norm"] = "local_response_norm"
      size: Count = 5
      """How many channels it looks at."""

      def build(self, shape: Shape) -> Module:
          to_3d, back = nn.Unflatten(1, (shape[0], 1)), nn.Flatten(1, 2)  # so that it takes vectors too
          return nn.Sequential(to_3d, nn.LocalResponseNorm(self.size), back)
"checkpoints-1.py": |
  import json
  import numpy as np, torch
  from PIL import Image, ImageOps

  description = json.load(open("model.json"))
  model = torch.export.load("model.pt2").module()

  height, width = description["image"]["size"]
  image = ImageOps.exif_transpose(Image.open("photo.jpg"))
  fit = {"pad": ImageOps.pad, "crop": ImageOps.fit, "stretch": Image.Image.resize}[description["image"]["fit"]]
  image = fit(image.convert(description["image"]["mode"]), (width, height), Image.BILINEAR)
  pixels = torch.tensor(np.atleast_3d(image)).permute(2, 0, 1).float()
  probabilities = model(pixels[None]).softmax(1)
  thresholds = torch.tensor(description.get("thresholds") or 1)
  print(description["classes"][(probabilities / thresholds).argmax()])
"checkpoints-2.py": |
  from normlab_workers.training import load_checkpoint

  model = load_checkpoint("model.safetensors")  # an nn.Module on the CPU, in train mode
"cli-1.sh": |
  normlab serve                                       # in a terminal of its own
  normlab submit examples/compare-norms.yaml --wait   # progress, then the table of results
  normlab runs --order-by val_rank --limit 5
  normlab diagnose 7
  normlab rerun 7 --fix --wait
  normlab download 7 model.pt2 model.json
"client-1.py": |
  from normlab import Client

  with Client() as client:  # NORMLAB_URL and NORMLAB_TOKEN, or Client(url, token, timeout=60)
      experiment = client.submit({"dataset": "digits", "network": {"preset": "mlp"}, "seeds": [0, 1]})
      experiment = client.wait(experiment.id)
      print(client.summary(experiment.id).verdict)
      client.download(experiment.best_run_id, "best-model")
"client-2.py": |
  client.runs(tag="paper").to_dataframe()  # a row for each run, a column for each parameter
  client.curves(experiment=1).to_dataframe()  # run_id, name, step, value
"comparing-1.sh": |
  normlab compare digits
  normlab compare photos --batch-size 2 --batch-size 32
  normlab compare photos --pretrained resnet18
"comparing-2.sh": |
  normlab summary 7 --separate width --best dropout --compare batch_size
"datasets-1.sh": |
  normlab datasets add houses.csv --label price      # or a workbook, Parquet, JSON, ARFF, an .npz
  normlab datasets add photos/ --name pets           # a folder is zipped and uploaded
  normlab datasets add plays.txt --task text         # also signals and forecasts: see below
  normlab datasets fetch cifar-10                    # or mnist, fashion-mnist
  normlab datasets show houses                       # also: list, delete
  curl -F name=houses -F label=price -F file=@houses.csv localhost:8000/api/v1/datasets
"datasets-2.sh": |
  normlab datasets add --like houses --keep year --split random    # makes houses-2
  normlab datasets download houses                                 # train.csv, val.csv and test.csv, for another tool
"datasets-3.sh": |
  normlab datasets add shakespeare.txt --task text    # or a folder or zip of files
"datasets-4.sh": |
  normlab datasets add GunPoint/                        # GunPoint_TRAIN.ts and GunPoint_TEST.ts
  normlab datasets add beats.csv --kind signal --label class
"datasets-5.sh": |
  normlab datasets add load.csv --task forecast --label demand --horizon 24 --lookback 168
"deploying-1.sh": |
  for name in NORMLAB_TOKEN POSTGRES_PASSWORD REDIS_PASSWORD; do echo "$name=$(openssl rand -hex 24)"; done > .env
  docker compose up --detach --scale worker=2    # add --profile gpu for a GPU worker, --profile scripts to run scripts
"deploying-2.sh": |
  export NORMLAB_DATABASE_URL=postgresql://normlab:…@db/normlab
  export NORMLAB_BROKER_URL=redis://:…@redis:6379/0
  export NORMLAB_STORAGE_URL=/mnt/shared/normlab

  NORMLAB_TOKEN=… normlab serve --host 0.0.0.0 --workers 0    # on one machine; it migrates the database
  normlab worker                                              # on each of the others
"deploying-3.sh": |
  docker compose --profile gpu --profile scripts stop worker gpu-worker script-worker
  docker compose exec -T postgres pg_dump --username normlab --format custom normlab > normlab.dump
  docker compose run --rm --no-deps -T --entrypoint tar api --directory /files --create . > files.tar
  docker compose start worker    # and gpu-worker, if you have one
"deploying-4.sh": |
  docker compose up --detach --wait postgres
  docker compose exec -T postgres pg_restore --username normlab --dbname normlab < normlab.dump
  docker compose run --rm --no-deps -T --entrypoint tar api --directory /files --extract < files.tar
  docker compose up --detach
"eval-mode-1.py": |
  import normlab

  report = normlab.diagnose(model, train_loader, val_loader)
  print(report)
  model = report.repaired()  # a copy in eval mode
  report.save("report.html")  # with plots; a notebook shows the same
"eval-mode-2.sh": |
  normlab diagnose 12                       # or GET /api/v1/runs/12/diagnosis, or the run's page
  normlab rerun 12 --fix --wait             # train again with the first fix
  normlab download 12 --ref recalibrated    # the same weights with the true statistics
"eval-mode-3.py": |
  report = normlab.diagnose(model, train_loader, val_loader, deploy="float16")  # or "bfloat16"
  model = report.repaired()  # takes float16 inputs
"eval-mode-4.py": |
  report = normlab.diagnose(
      detector,
      train_loader,
      val_loader,
      forward=lambda model, batch: model(batch[0]),
      score=lambda detections, batch: mean_best_iou(detections, batch[1]),
  )
"fine-tuning-1.sh": |
  normlab models fetch timm/resnet18.a1_in1k       # stored as resnet18.a1_in1k
  normlab datasets add photos/ --name my-photos
  normlab submit spec.yaml --wait
"fine-tuning-2.yaml": |
  dataset: my-photos
  network: {pretrained: resnet18.a1_in1k}
"fine-tuning-3.yaml": |
  dataset: my-photos
  network:
    pretrained: resnet18.a1_in1k
    image_size: 128
  training:
    batch_size: 16
    optimizer: {type: adamw, lr: 0.002, backbone_lr_factor: 0.1}
    random_resized_crop: {scale: [0.5, 1]}
    random_horizontal_flip: {p: 0.5}
  sweep:
    network.norm: [{type: batch_norm}, {type: batch_norm, frozen: true}, {type: group_norm, groups: 32}]
"fine-tuning-4.py": |
  model = timm.create_model("resnet18", num_classes=2)
  model.load_state_dict(safetensors.torch.load_file("model.safetensors"))  # It takes scaled RGB images.
"fine-tuning-5.sh": |
  normlab submit examples/freeze-batch-norm.yaml --set dataset=my-photos --set training.epochs=20 --wait
"fine-tuning-6.sh": |
  normlab continue 12 --epochs 10
"fine-tuning-7.yaml": |
  dataset: other-photos
  network:
    start_from: {run: 12}
    freeze: backbone
"gpu-1.py": |
  from normlab_kernels.cuda import self_check

  check = self_check("cuda:0")
  print(check.passed, check.device, check.detail)
"gpu-2.sh": |
  python -m benchmarks.gpu_check
"gpu-3.sh": |
  make gpu-wheels GPU_PYTHON=3.12                             # that machine's Python; about 180 MB
  python -m benchmarks.gpu_check --wheels build/gpu-wheels    # there, once you have copied the checkout
"gpu-4.sh": |
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck pytest tests/kernels/cuda -m gpu
  compute-sanitizer --tool racecheck pytest tests/kernels/cuda/test_self_check.py -m gpu
"layers-1.py": |
  import torch
  from normlab_kernels import BatchNorm2d, GroupNorm, RMSNorm, convert

  norm = BatchNorm2d(64, activation="relu")
  x, shortcut = torch.randn(2, 8, 64, 14, 14)
  y = norm(x, shortcut)  # relu(norm(x) + shortcut), in one kernel
  y = GroupNorm(8, 64, activation="silu")(x)  # channels-last stays channels-last

  tokens, residual = torch.randn(2, 8, 128, 768)
  y, stream = RMSNorm(768).add_and_norm(tokens, residual)  # norm(tokens + residual), and that sum

  model = torch.nn.Sequential(torch.nn.Conv2d(3, 64, 3), torch.nn.BatchNorm2d(64), torch.nn.ReLU())
  model = convert(model, fuse=True)  # in place; the state dict and the results stay the same
"layers-2.py": |
  convert(model, *, statistics_group_size=None, fuse=False, verbose=True)
  revert(model)
"layers-3.py": |
  from normlab_kernels import swap_norms

  model = swap_norms(model, "rms_norm")  # in place
  model = swap_norms(model, {"type": "group_norm", "groups": 32}, only=["1"])  # at or under these names
"layers-4.py": |
  BatchNorm2d(num_features, eps=1e-5, momentum=0.1, affine=True, track_running_stats=True, device=None, dtype=None,
              *, bias=True, activation=None, bessel="running", initial_variance=1.0,
              statistics_group_size=1, ghost_batch_size=None, frozen=False, max_pool=False,
              renorm=False, renorm_warmup=1000)
"layers-5.sh": |
  torchrun --standalone --nproc-per-node 2 examples/torchrun_batch_norm.py
"layers-6.py": |
  GroupNorm(num_groups, num_channels, eps=1e-5, affine=True, device=None, dtype=None, *, bias=True, activation=None)
  InstanceNorm2d(num_features, eps=1e-5, momentum=0.1, affine=False, track_running_stats=False,
                 device=None, dtype=None, *, bias=True, activation=None)
"layers-7.py": |
  from normlab_kernels import BatchNorm1d

  signals, lengths = torch.randn(3, 64, 50), torch.tensor([50, 20, 35])
  y = BatchNorm1d(64)(signals, mask=torch.arange(50) < lengths[:, None])
"layers-8.py": |
  DynamicTanh(normalized_shape, alpha=0.5, *, channels_first=False, device=None, dtype=None)
"layers-9.py": |
  OnlineBatchNorm(num_features, eps=1e-5, momentum=0.01, *, activation=None, track_variance=True, control=True)
"layers-10.py": |
  NormalizeScale(num_features, p=2.0, eps=1e-10, scale=None, *, size=None, across_spatial=False,
                 l1=0.0, l2=0.0, grad_scale=1.0)
"layers-11.py": |
  from normlab_kernels import backend_name, threading_layer, use_backend

  backend_name("cpu", torch.float32)  # 'cpu'
  with use_backend("reference"):  # or "auto"; for the whole process; a backward pass follows its forward
      y = norm(x)
  threading_layer()  # 'omp'
"nodes-1.yaml": |
  resources: {nodes: 2, ranks: 4}                                  # four ranks on each of two workers
  network: {norm: {type: batch_norm, statistics_group_size: 4}}    # shared within each machine; 0 for all
"nodes-2.sh": |
  NORMLAB_NODE_ADDRESS=10.0.0.5 normlab worker
"nodes-3.sh": |
  normlab run --nodes 2 --gpus 4 -- python train.py
"papers-1.sh": |
  normlab datasets fetch fashion-mnist
  normlab submit examples/papers/wu-he.yaml --wait
"predictions-1.sh": |
  normlab predict 113 new.csv --output labels.csv    # or a workbook, images, a zip, a folder, an .npz
  normlab generate 12 "ROMEO:"                       # with a model of text
"predictions-2.py": |
  import normlab

  model = normlab.load("run-113-best")  # the folder of `normlab download 113`; no service is needed
  predictions = model.predict("new.csv")  # or a DataFrame, a list of dicts, images, an array
  predictions.to_dataframe()

  normlab.Client().predict(113, [{"age": 41, "income": "$2,100.00"}])  # the same, by a worker
"predictions-3.sh": |
  normlab generate 12 "ROMEO:" --length 200 --temperature 0.5 --seed 1
  curl "$NORMLAB_URL/api/v1/runs/12/generate" --json '{"prompt": "ROMEO:", "length": 200}'
"predictions-4.sh": |
  curl "$NORMLAB_URL/api/v1/runs/113/predictions?wait=60" -F file=@new.csv
  curl "$NORMLAB_URL/api/v1/runs/113/predictions?wait=60" --json '[{"age": 41, "income": "$2,100.00"}]'
  curl "$NORMLAB_URL/api/v1/predictions/7/result" --output labels.csv
"publishing-1.sh": |
  normlab publish 12 churn          # churn now means run 12's recommended checkpoint, as churn@1
  normlab predict churn new.csv
  normlab download churn --onnx     # into the folder churn@1
  normlab publish 15 churn          # churn@2; churn@1 still works
  normlab rollback churn            # churn means churn@1 again
"publishing-2.sh": |
  curl localhost:8000/api/v1/published/churn/predict --json '[{"age": 41, "income": "$2,100.00"}]'
"scores-1.yaml": |
  dataset: transactions
  network: {preset: mlp}
  training:
    metric: f1
    early_stopping: {patience: 5}
"scripts-1.sh": |
  NORMLAB_RUN_CODE=1 normlab serve      # read "What a script can reach" first if others use this service
  normlab run --wait -- python train.py
"scripts-2.sh": |
  cd examples/unet
  normlab run --sweep norm=batch_norm,group_norm,instance_norm --seeds 3 --tune lr=1e-4:1e-1:log --wait -- python train.py {norm} {seed} {lr}
"scripts-3.py": |
  torch.manual_seed(seed)
  model = normlab_kernels.swap_norms(build(), norm)
  with normlab.track(model, total_steps=steps) as run:  # on a worker, this is the queued run
      ...
      run.log({"val/dice": dice}, step=step)
"scripts-4.sh": |
  normlab outputs 7                 # list them
  normlab outputs 7 -o results      # save them all
  normlab outputs 7 --code          # save the code that it ran from
"scripts-5.py": |
  state = run.output_dir / "state.pt"
  first_step = load(state) if state.exists() else 0


  def save_and_leave(*_):
      torch.save(everything(), state.with_suffix(".part"))
      state.with_suffix(".part").replace(state)  # so that a kill cannot leave half of a file
      sys.exit()


  signal.signal(signal.SIGTERM, save_and_leave)
"scripts-6.sh": |
  curl --data-binary @code.zip localhost:8000/api/v1/code          # {"hash": "9f2c…", "size": 5120}
  curl --data-binary @spec.yaml localhost:8000/api/v1/experiments
"scripts-7.yaml": |
  script:
    command: [python, train.py, "{norm}", "{seed}", "{lr}", "{epochs}"]
    code: 9f2c…                      # in Python: Client().upload_code(folder)
    parameters: {epochs: 10}
    requirements: requirements.txt   # optional, as is dataset
  resources: {gpus: 1, threads: 4, memory: 8GB}
  sweep: {norm: [batch_norm, group_norm]}
  tune: {lr: {low: 1e-4, high: 1e-1, log: true}}
  seeds: [0, 1, 2]
"sequences-1.sh": |
  normlab datasets add shakespeare.txt --task text    # or a folder of files
  normlab compare shakespeare                         # norms, placements and QK norm
  normlab generate 12 "ROMEO:"                        # 12 is the run that compare names
"sequences-2.yaml": |
  dataset: shakespeare
  network:
    preset: {type: transformer, depth: 4, width: 128, heads: 4, context: 64, placement: pre, qk_norm: false}
    norm: {type: rms_norm}    # layer_norm unless given
"sequences-3.sh": |
  normlab datasets add GunPoint    # a folder with GunPoint_TRAIN.ts and GunPoint_TEST.ts, or an N×C×L array
  normlab train gunpoint
"sequences-4.sh": |
  normlab datasets add load.csv --task forecast --label demand --horizon 24 --lookback 168
  normlab compare load
  normlab predict 31 recent.csv    # the next 24 values, with their times
"sequences-5.py": |
  import json, torch

  characters = json.load(open("model.json"))["classes"]
  model = torch.export.load("model.pt2").module()
  logits = model(torch.tensor([[characters.index(each) for each in "ROMEO:"]]))
  print(characters[logits[0, -1].argmax()])
"spec-1.yaml": |
  name: first-convnet
  dataset: digits
  network:
    norm: {type: batch_norm}     # what every `norm` slot becomes
    layers:                      # or, for instance, preset: {type: resnet, depth: 20}
      - {type: conv, channels: 16, kernel: 3}
      - {type: norm, name: stem_norm}
      - relu                     # short for {type: relu}
      - {type: residual, layers: [{type: conv, channels: 32, stride: 2}, norm]}
      - relu
      - flatten
      - linear                   # one output for each class
  training:
    epochs: 5
    optimizer: {type: adamw, lr: 1e-3}
"sweeps-1.yaml": |
  dataset: digits
  network:
    preset: {type: convnet}
  training:
    steps: 600
  seeds: [0, 1, 2]
  sweep:
    network.norm: [{type: batch_norm}, {type: group_norm, groups: 4}]
    training.batch_size: [2, 32]
"tables-1.sh": |
  normlab train houses.csv --label price
"team-1.sh": |
  normlab users add alice --role member    # prints her token, once
  normlab users list
  normlab users edit alice --role viewer
  normlab users remove alice
"team-2.sh": |
  normlab tokens add laptop    # prints it, once
  normlab tokens list
  normlab tokens revoke 7
"team-3.sh": |
  NORMLAB_PROXY_USER_HEADER=X-Forwarded-User
  NORMLAB_PROXY_ADDRESSES=10.0.0.5       # addresses or networks, with commas between them
  NORMLAB_PROXY_ROLE=member              # of a newcomer; the default is viewer, and `none` refuses them
"team-4.sh": |
  normlab users edit alice --max-running-jobs 4 --max-stored-bytes 50GB    # `none` lifts one
"team-5.sh": |
  normlab trash list
  normlab trash restore 3    # an entry's number
  normlab trash empty        # frees the space now: your own entries, or as an administrator everyone's
"team-6.sh": |
  normlab runs --owner alice --since 2026-03-01 --before 2026-04-01
"tracking-1.py": |
  import normlab

  with normlab.track(model, name="unet", parameters={"lr": 3e-3}) as run:  # NORMLAB_URL, NORMLAB_TOKEN
      for step, (x, y) in enumerate(batches, 1):
          ...
          run.log({"train/loss": loss}, step=step)  # numbers or tensors, under any names
      run.diagnose(train_loader, val_loader)  # stores the report, and returns it
      run.save()  # the state dict, as the checkpoint `last`
  print(run.url)
"tracking-2.py": |
  from normlab.lightning import NormlabCallback

  trainer = lightning.Trainer(callbacks=[NormlabCallback("unet")])
"tracking-3.py": |
  from normlab.huggingface import NormlabCallback

  trainer = transformers.Trainer(model, args, callbacks=[NormlabCallback("llama")], ...)
"tracking-4.sh": |
  NORMLAB_OFFLINE=1 python train.py            # on a machine with no network
  rsync -a --remove-source-files cluster:.normlab/spool/ spool/
  normlab sync spool                           # with no folder: this machine's own spool
"tracking-5.sh": |
  run=http://127.0.0.1:8000/api/v1/tracking/$(uuidgen)
  curl -X PUT $run -d '{"name": "unet", "parameters": {"lr": 0.003}}'
  curl $run/events -d '{"events": [
    {"kind": "progress", "step": 2, "series": {"val/loss": {"steps": [1, 2], "values": [2.3, 1.9]}}},
    {"kind": "end", "status": "succeeded"}]}'
"tuning-1.yaml": |
  dataset: digits
  network:
    preset: {type: convnet}
  training:
    steps: 600
  sweep:
    network.norm: [batch_norm, group_norm, l2_norm]
    training.batch_size: [2, 32]
  tune:
    training.optimizer.lr: {low: 1e-4, high: 10, log: true}
    training.optimizer.weight_decay: [0, 5e-4]
  seeds: [0, 1, 2]
"tutorial-1.sh": |
  pip install .
  normlab serve
"tutorial-2.sh": |
  curl -O https://raw.githubusercontent.com/mwaskom/seaborn-data/master/penguins.csv
  normlab datasets add penguins.csv --label species
"tutorial-3.sh": |
  normlab compare penguins
"tutorial-4.sh": |
  normlab scores 41      # every score beside the baseline's, and each class's precision and recall
  normlab diagnose 41    # whether it does as well in eval mode as in training, and if not, why
"tutorial-5.sh": |
  normlab predict 41 new.csv --output species.csv
"tutorial-6.py": |
  import normlab

  print(normlab.load("run-41-best").predict("new.csv")["prediction"])
"examples/compare-norms.yaml": |
  # Which normalization holds up as the batch shrinks? Five norms × three batch sizes × three seeds,
  # each at the learning rate that suits it.
  #
  #   normlab submit examples/compare-norms.yaml --wait
  #   normlab submit examples/compare-norms.yaml --wait --set dataset=YOUR-IMAGES
  name: norms-by-batch-size
  dataset: digits
  network:
    preset: {type: convnet, channels: [16, 32], hidden_channels: [64], bias: auto}
  training:
    steps: 600 # Not epochs, which would give the small batches more updates.
    optimizer: {type: adamw}
  seeds: [0, 1, 2]
  sweep:
    network.norm:
      - {type: batch_norm}
      - {type: online_batch_norm}
      - {type: group_norm, groups: 4}
      - {type: normalize_scale}
      - {type: none}
    training.batch_size: [2, 8, 32]
  tune:
    training.optimizer.lr: {low: 1e-4, high: 1, log: true}
"examples/eval_mode.py": |
  """From a model that fails in eval mode to a repaired one, with no service: python examples/eval_mode.py

  It keeps a moving average of the weights, as many training scripts do, and forgets the batch norms' buffers.

  Its data comes with scikit-learn: pip install scikit-learn.
  """

  import copy

  import torch
  from sklearn.datasets import load_digits
  from torch import nn
  from torch.utils.data import DataLoader, TensorDataset, random_split

  import normlab

  torch.manual_seed(0)
  images, labels = load_digits(return_X_y=True)
  digits = TensorDataset(torch.tensor(images).float().view(-1, 1, 8, 8) / 16, torch.tensor(labels))
  train_set, val_set = random_split(digits, [0.7, 0.3])
  train_loader, val_loader = DataLoader(train_set, 32, shuffle=True), DataLoader(val_set, 64)

  model = nn.Sequential(
      *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
      *(nn.Conv2d(16, 32, 3, stride=2), nn.BatchNorm2d(32), nn.ReLU()),
      *(nn.Flatten(), nn.Linear(32 * 3 * 3, 10)),
  )
  averaged = copy.deepcopy(model)
  optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
  for _ in range(5):
      for x, y in train_loader:
          optimizer.zero_grad()
          nn.functional.cross_entropy(model(x), y).backward()
          optimizer.step()
          for mean, latest in zip(averaged.parameters(), model.parameters(), strict=True):
              mean.data.lerp_(latest.data, 0.05)

  report = normlab.diagnose(averaged, train_loader, val_loader)
  print(report)
  report.save("report.html")

  repaired = report.repaired()
  right = sum(int((repaired(x).argmax(1) == y).sum()) for x, y in val_loader)
  print(f"\nThe repaired model gets {right} of {len(val_set)} right. The plots are in report.html.")
"examples/freeze-batch-norm.yaml": |
  # Should I freeze batch norm when I fine-tune? ResNet-18 on the ants and bees of PyTorch's transfer-learning
  # tutorial. The images are small and the epochs few, so that a CPU can run it.
  #
  #   normlab models fetch timm/resnet18.a1_in1k
  #   normlab datasets add hymenoptera_data --name ants-and-bees --image-size 96 --fit crop
  #   normlab submit examples/freeze-batch-norm.yaml --wait
  name: freeze-batch-norm
  dataset: ants-and-bees
  network:
    pretrained: resnet18.a1_in1k
    image_size: 64
  training:
    epochs: 4
    optimizer: {type: adamw, lr: 0.002, base_batch_size: 32, backbone_lr_factor: 0.1}
    random_resized_crop: {scale: [0.5, 1]}
    random_horizontal_flip: {p: 0.5}
  resources: {threads: 1}
  seeds: [0, 1, 2]
  sweep:
    network.norm: [{type: batch_norm}, {type: batch_norm, frozen: true}]
    training.batch_size: [2, 8, 32]
"examples/images.yaml": |
  # ResNet-20 on images, with the usual recipe.
  #
  #   normlab datasets fetch fashion-mnist
  #   normlab submit examples/images.yaml --wait
  name: resnet-20
  dataset: fashion-mnist
  network:
    norm: {type: batch_norm}
    preset: {type: resnet, depth: 20}
  training:
    epochs: 10
    batch_size: 128
    optimizer: {type: sgd, lr: 0.1, nesterov: true, weight_decay: 5e-4, norm_weight_decay: 0}
    warmup_steps: 200
    label_smoothing: 0.1
    random_crop: {padding: 2}
    random_horizontal_flip: {p: 0.5}
"examples/own_loop.py": |
  """Tracks a plain training loop: `normlab serve`, and then python examples/own_loop.py

  It trains two seeds at two momenta. The loss curves of a seed are the same, and only one momentum is healthy.
  Its data comes with scikit-learn: pip install scikit-learn.
  """

  import torch
  from sklearn.datasets import load_digits
  from torch import nn
  from torch.utils.data import DataLoader, TensorDataset, random_split

  import normlab

  EPOCHS = 5

  images, labels = load_digits(return_X_y=True)
  digits = TensorDataset(torch.tensor(images).float().view(-1, 1, 8, 8) / 16, torch.tensor(labels))
  train_set, val_set = random_split(digits, [0.7, 0.3], torch.Generator().manual_seed(0))
  train_loader, val_loader = DataLoader(train_set, 32, shuffle=True), DataLoader(val_set, 64)


  @torch.no_grad()
  def accuracy(model):
      model.eval()
      right = sum((model(x).argmax(1) == y).sum() for x, y in val_loader)
      model.train()
      return right / len(val_set)


  def train(momentum, seed):
      torch.manual_seed(seed)
      model = nn.Sequential(
          *(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16, momentum=momentum), nn.ReLU()),
          *(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32, momentum=momentum), nn.ReLU()),
          *(nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
      )
      optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

      with normlab.track(model, name="own-loop", parameters={"momentum": momentum}, seed=seed) as run:
          for _ in range(EPOCHS):
              for x, y in train_loader:
                  loss = nn.functional.cross_entropy(model(x), y)
                  optimizer.zero_grad()
                  loss.backward()
                  optimizer.step()
                  run.log({"train/loss": loss})
              run.log({"val/accuracy": accuracy(model)})
          report = run.diagnose(train_loader, val_loader)
          run.save()
      print(f"momentum {momentum}, seed {seed}: {report.health} at {report.scores.running:.1%}, {run.url}")


  for momentum in (0.1, 0.001):
      for seed in (0, 1):
          train(momentum, seed)
"examples/papers/etth2.py": |
  """Lays out ETTh2 as Zeng et al. (2023) use it: python etth2.py ETTh2.csv etth2-long.csv

  Each of its seven columns becomes a series, standardized by its first 12 months. Two times 4 months follow.
  """

  import csv
  import sys
  from pathlib import Path

  import numpy as np

  MONTH = 30 * 24
  SPLITS = ["train"] * 12 * MONTH + ["val"] * 4 * MONTH + ["test"] * 4 * MONTH

  header, *rows = csv.reader(Path(sys.argv[1]).read_text().splitlines())
  rows = rows[: len(SPLITS)]
  with Path(sys.argv[2]).open("w", newline="") as file:
      writer = csv.writer(file)
      writer.writerow(["date", "series", "value", "split"])
      for index, name in enumerate(header[1:], 1):
          values = np.array([float(row[index]) for row in rows])
          values = (values - values[: 12 * MONTH].mean()) / values[: 12 * MONTH].std()
          writer.writerows(
              [row[0], name, value, split] for row, value, split in zip(rows, values, SPLITS, strict=True)
          )
"examples/papers/etth2.yaml": |
  # Zeng et al., 2023: a linear model on ETTh2 (zhouhaoyi/ETDataset), with and without the last value subtracted.
  #
  #   python examples/papers/etth2.py ETTh2.csv long.csv
  #   normlab datasets add long.csv --name etth2 --task forecast --label value --group series --horizon 720 --lookback 336
  #   normlab submit examples/papers/etth2.yaml --wait
  name: A linear forecast of ETTh2
  dataset: etth2
  network:
    preset: {type: mlp, hidden_channels: []}
  training:
    steps: 1200
    batch_size: 224
    optimizer: {type: adamw, lr: 2e-3, weight_decay: 0}
    metric: mse
  seeds: [0, 1]
  sweep:
    network.input_norm: [none, last_value, revin]
"examples/papers/fashion-mnist.yaml": |
  # Fashion-MNIST's own benchmark table lists 93.4% for a small convnet with batch norm.
  #
  #   normlab datasets fetch fashion-mnist
  #   normlab submit examples/papers/fashion-mnist.yaml --wait
  name: A small convnet on Fashion-MNIST
  dataset: fashion-mnist
  network:
    preset: {type: convnet, channels: [32, 64], convs_per_stage: 2, hidden_channels: [256], dropout: 0.2}
  training:
    epochs: 15
    batch_size: 128
    optimizer: {type: sgd, lr: 0.1, nesterov: true, weight_decay: 5e-4, norm_weight_decay: 0}
    warmup_steps: 400
    label_smoothing: 0.1
    random_crop: {padding: 1}
    random_horizontal_flip: {p: 0.5}
"examples/papers/fcn.yaml": |
  # Wang et al., 2017, on three sets of the UCR archive. Each is a folder with a _TRAIN and a _TEST file.
  #
  #   for set in GunPoint ItalyPowerDemand ArrowHead; do normlab datasets add $set --name ${set,,}; done
  #   normlab submit examples/papers/fcn.yaml --wait
  name: Wang's FCN
  dataset: gunpoint
  network:
    preset: {type: fcn}
  resources: {threads: 1}
  sweep:
    dataset: [gunpoint, italypowerdemand, arrowhead]
"examples/papers/ioffe-szegedy.yaml": |
  # Ioffe and Szegedy, "Batch Normalization" (2015), figure 1: three sigmoid layers of 100 units learn much faster
  # with batch norm.
  #
  #   normlab datasets fetch fashion-mnist
  #   normlab submit examples/papers/ioffe-szegedy.yaml --wait
  name: A sigmoid MLP, after Ioffe and Szegedy
  dataset: fashion-mnist
  network:
    preset: {type: mlp, hidden_channels: [100, 100, 100], activation: sigmoid}
  training:
    steps: 50000
    batch_size: 60
    optimizer: {type: sgd, lr: 0.1, momentum: 0}
    schedule: constant
  seeds: [0, 1, 2]
  sweep:
    network.norm: [{type: batch_norm}, {type: none}]
"examples/papers/l2-bias.yaml": |
  # The network of wu-he.yaml with the L2 layers, which subtract no mean: without a bias before them, and with one.
  #
  #   normlab datasets fetch fashion-mnist
  #   normlab submit examples/papers/l2-bias.yaml --wait
  name: A bias before the L2 layers
  dataset: fashion-mnist
  network:
    preset: {type: resnet, depth: 8}
  training:
    steps: 500
    batch_size: 32
    optimizer: {type: sgd, lr: 0.05, weight_decay: 1e-4}
    warmup_steps: 100
  resources: {threads: 1}
  seeds: [0, 1, 2]
  sweep:
    network.norm: [normalize_scale, l2_norm]
    network.preset.bias: [auto, true]
"examples/papers/nanogpt.yaml": |
  # nanoGPT's run for a CPU, on Tiny Shakespeare: data/tinyshakespeare/input.txt of karpathy/char-rnn.
  #
  #   normlab datasets add input.txt --name shakespeare --task text --shares 90/9.9/0.1
  #   normlab submit examples/papers/nanogpt.yaml --wait
  name: nanoGPT on Tiny Shakespeare
  dataset: shakespeare
  network:
    preset: {type: transformer, depth: 4, width: 128, heads: 4, context: 64}
    norm: {type: layer_norm}
  training:
    steps: 2000
    batch_size: 12
    optimizer: {type: adamw, lr: 1e-3, betas: [0.9, 0.99], weight_decay: 0.1, norm_weight_decay: 0}
    warmup_steps: 100
    final_lr_factor: 0.1
    clip_grad_norm: 1
"examples/papers/qk-norm.yaml": |
  # Wortsman et al., 2023: QK norm widens the range of learning rates that train. The data is that of nanogpt.yaml.
  name: QK norm and the learning rate
  dataset: shakespeare
  network:
    preset: {type: transformer, depth: 4, width: 64, context: 32}
  training:
    steps: 300
    batch_size: 16
    optimizer: {type: adamw, betas: [0.9, 0.95], weight_decay: 0}
    warmup_steps: 15
  resources: {threads: 1}
  seeds: [0, 1]
  sweep:
    network.preset.qk_norm: [false, true]
  tune:
    training.optimizer.lr: [1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3]
  prune: false
"examples/papers/warm-up.yaml": |
  # Xiong et al., 2020: post-norm needs a warm-up, and pre-norm does not. The data is that of nanogpt.yaml.
  name: Which placement needs a warm-up
  dataset: shakespeare
  network:
    preset: {type: transformer, depth: 12, width: 64, context: 32, init: xavier}
  training:
    steps: 200
    batch_size: 16
    optimizer: {type: adamw, lr: 1e-3, betas: [0.9, 0.98], weight_decay: 0}
  resources: {threads: 1}
  seeds: [0, 1]
  sweep:
    network.preset.placement: [post, pre]
    training.warmup_steps: [0, 80]
"examples/papers/wu-he-shallow.yaml": |
  # The sweep of wu-he.yaml on a shallow network that flattens its last image. Batch norm hardly suffers here.
  #
  #   normlab datasets fetch fashion-mnist
  #   normlab submit examples/papers/wu-he-shallow.yaml --wait
  name: Norms by batch size, in a shallow network
  dataset: fashion-mnist
  network:
    layers:
      - {type: conv, channels: 16, stride: 2}
      - norm
      - relu
      - {type: conv, channels: 32, stride: 2}
      - norm
      - relu
      - {type: conv, channels: 64, stride: 2}
      - norm
      - relu
      - flatten
      - linear
  training:
    epochs: 1
    optimizer: {type: sgd, lr: 0.05, base_batch_size: 32, weight_decay: 1e-4}
    warmup_steps: 100
  seeds: [0, 1, 2]
  sweep:
    network.norm:
      - {type: batch_norm}
      - {type: group_norm, groups: 4}
      - {type: online_batch_norm}
      - {type: normalize_scale}
      - {type: l2_norm}
    training.batch_size: [2, 8, 32]
"examples/papers/wu-he-tuned.yaml": |
  # The ends of wu-he.yaml's sweep and the L2 layers, with each norm at its own best learning rate.
  #
  #   normlab datasets fetch fashion-mnist
  #   normlab submit examples/papers/wu-he-tuned.yaml --wait
  name: Tuned norms by batch size, after Wu and He
  dataset: fashion-mnist
  network:
    preset: {type: resnet, depth: 8}
  training:
    epochs: 1
    optimizer: {type: sgd, base_batch_size: 32, weight_decay: 1e-4}
    warmup_steps: 10
  resources: {threads: 1}
  seeds: [0, 1, 2]
  sweep:
    network.norm: [batch_norm, group_norm, normalize_scale, l2_norm]
    training.batch_size: [2, 32]
  tune:
    training.optimizer.lr: {low: 3e-3, high: 10, log: true}
  trials: 6
"examples/papers/wu-he.yaml": |
  # Wu and He, "Group Normalization" (2018), figure 1: batch norm suffers as the batch shrinks, and group norm does not.
  # As there, every run sees the same samples, and the learning rate follows the batch size.
  #
  #   normlab datasets fetch fashion-mnist
  #   normlab submit examples/papers/wu-he.yaml --wait
  name: Norms by batch size, after Wu and He
  dataset: fashion-mnist
  network:
    preset: {type: resnet, depth: 8}
  training:
    epochs: 1
    optimizer: {type: sgd, lr: 0.05, base_batch_size: 32, weight_decay: 1e-4}
    warmup_steps: 100
  resources: {threads: 1}
  seeds: [0, 1, 2]
  sweep:
    network.norm:
      - {type: batch_norm}
      - {type: group_norm, groups: 4}
      - {type: online_batch_norm}
    training.batch_size: [2, 8, 32]
"examples/table.py": |
  """From a CSV file to predictions. Start `normlab serve`, then run this.

  The data is scikit-learn's copy of the UCI wine data (Aeberhard and Forina): pip install scikit-learn.
  """

  import csv
  import tempfile
  from pathlib import Path

  from sklearn.datasets import load_wine

  import normlab

  wine = load_wine()

  with normlab.Client() as client, tempfile.TemporaryDirectory() as scratch:
      folder = Path(scratch)

      if "wine" not in [dataset.name for dataset in client.datasets()]:
          with (folder / "wine.csv").open("w", newline="") as file:
              writer = csv.writer(file)
              writer.writerow([*wine.feature_names, "cultivar"])
              writer.writerows([*x, wine.target_names[y]] for x, y in zip(wine.data, wine.target, strict=True))
          client.add_dataset(folder / "wine.csv", "wine", label="cultivar")

      experiment = client.submit(Path(__file__).with_name("table.yaml"))
      (run,) = client.wait(experiment.id).runs
      if run.results is None:
          raise SystemExit(f"Run {run.id} ended as {run.status}: {run.error}")
      print(f"Test accuracy: {run.results.test_accuracy:.1%}")

      with (folder / "new.csv").open("w", newline="") as file:
          csv.writer(file).writerows([wine.feature_names, *wine.data[[0, 100, 170]]])
      client.download(run.id, folder)
      model = normlab.load(folder)  # It needs no service.
      predictions = model.predict(folder / "new.csv")

  print("Predictions:", *predictions["prediction"])
"examples/table.yaml": |
  # A small network for a table. table.py runs it on the UCI wine data; for a table of your own:
  #
  #   normlab datasets add customers.csv --name customers --label churned
  #   normlab submit examples/table.yaml --wait --set dataset=customers
  name: table
  dataset: wine
  network:
    layers:
      - {type: linear, features: 64}
      - {type: batch_norm, name: hidden_norm}
      - {type: relu}
      - {type: dropout, p: 0.1}
      - {type: linear}
  training:
    epochs: 40
    batch_size: 16
    optimizer: {type: adamw, lr: 3e-3}
    early_stopping: {patience: 10}
"examples/torchrun_batch_norm.py": |
  """Data-parallel training with batch statistics shared by all ranks, on CPUs or GPUs.

      torchrun --standalone --nproc-per-node 2 examples/torchrun_batch_norm.py

  Across machines, run it on each with `--nnodes N --rdzv-backend c10d --rdzv-endpoint HOST:PORT` in place of
  `--standalone`. Its data comes with scikit-learn: pip install scikit-learn.
  """

  import os

  import torch
  import torch.distributed as dist
  from sklearn.datasets import load_digits
  from torch import nn

  from normlab_kernels import BatchNorm1d, BatchNorm2d

  SAMPLES_PER_RANK = 4
  STEPS = 300
  HELD_OUT = 300


  def main() -> None:
      device = torch.device("cpu")
      if torch.cuda.is_available():
          device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
          torch.cuda.set_device(device)
      dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
      rank, world = dist.get_rank(), dist.get_world_size()

      torch.manual_seed(0)  # every rank draws the same batches, and takes its own share of each
      digits = load_digits()
      order = torch.randperm(len(digits.images))
      images = torch.tensor(digits.images, dtype=torch.float32)[order, None].to(device)
      labels = torch.tensor(digits.target)[order].to(device)

      # For a model that already has PyTorch's batch norms: convert(model, statistics_group_size=0, fuse=True).
      model = nn.Sequential(
          nn.Conv2d(1, 16, 3, bias=False),
          BatchNorm2d(16, activation="relu", statistics_group_size=0),
          nn.Flatten(),
          nn.Linear(16 * 6 * 6, 64, bias=False),
          BatchNorm1d(64, activation="relu", statistics_group_size=0),
          nn.Linear(64, 10),
      ).to(device)
      parallel = nn.parallel.DistributedDataParallel(model)
      optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

      for batch in torch.randint(HELD_OUT, len(images), (STEPS, world, SAMPLES_PER_RANK)):
          optimizer.zero_grad()
          nn.functional.cross_entropy(parallel(images[batch[rank]]), labels[batch[rank]]).backward()
          optimizer.step()

      if rank == 0:
          with torch.no_grad():
              correct = model.eval()(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]
          print(f"held-out accuracy with {world} ranks: {correct.float().mean():.3f}")
      dist.destroy_process_group()


  if __name__ == "__main__":
      main()
"examples/unet/cells.py": |
  """Made-up microscope images: round cells to be found, among square debris that is just as bright."""

  import torch
  from torch.utils.data import TensorDataset

  SIDE, SHAPES = 32, 3


  def make_cells(count, seed):
      """Images and masks of (count, 1, SIDE, SIDE). Each image has its own exposure, as real slides do."""
      generator = torch.Generator().manual_seed(seed)

      def uniform(low, high, shapes=1):
          return low + (high - low) * torch.rand(count, shapes, 1, 1, generator=generator)

      def scattered(distance):
          down = (torch.arange(SIDE)[:, None] - uniform(2, SIDE - 2, SHAPES)).abs()
          across = (torch.arange(SIDE) - uniform(2, SIDE - 2, SHAPES)).abs()
          return (distance(down, across) < uniform(2.5, 5, SHAPES)).any(1, keepdim=True)

      cells, debris = scattered(torch.hypot), scattered(torch.maximum)
      images = (cells | debris) + 0.15 * torch.randn(count, 1, SIDE, SIDE, generator=generator)
      return TensorDataset(images * uniform(-1, 1).exp() + uniform(-1, 1), cells.float())
"examples/unet/train.py": |
  """Trains a small U-Net at batch size 2 with one norm: python train.py batch_norm 0 0.003

  The README beside this file has the command that compares norms.
  """

  import argparse

  import torch
  from cells import make_cells
  from torch import nn
  from torch.utils.data import DataLoader
  from unet import UNet

  import normlab
  from normlab_kernels import swap_norms

  BATCH_SIZE, VALIDATIONS = 2, 6

  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("norm", help="such as batch_norm, group_norm, instance_norm or none")
  parser.add_argument("seed", type=int)
  parser.add_argument("lr", type=float)
  parser.add_argument("--steps", type=int, default=600)
  options = parser.parse_args()

  train_set, val_set = make_cells(BATCH_SIZE * options.steps, seed=0), make_cells(128, seed=1)
  torch.manual_seed(options.seed)
  train_loader, val_loader = DataLoader(train_set, BATCH_SIZE, shuffle=True), DataLoader(val_set, 32)
  model = swap_norms(UNet(), options.norm)
  optimizer = torch.optim.AdamW(model.parameters(), options.lr, fused=True)
  schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)


  @torch.no_grad()
  def dice():
      """Twice the overlap of the predicted and the true cells, over the sum of their areas."""
      model.eval()
      found = torch.cat([model(images) > 0 for images, _ in val_loader])
      model.train()
      true = val_set.tensors[1]
      return 2 * (found * true).sum() / (found.sum() + true.sum())


  parameters = {"norm": options.norm, "lr": options.lr}
  with normlab.track(
      model, name="unet", parameters=parameters, seed=options.seed, total_steps=options.steps
  ) as run:
      for step, (images, masks) in enumerate(train_loader, 1):
          loss = nn.functional.binary_cross_entropy_with_logits(model(images), masks)
          optimizer.zero_grad()
          loss.backward()
          optimizer.step()
          schedule.step()
          run.log({"train/loss": loss}, step=step)
          if step * VALIDATIONS % options.steps < VALIDATIONS:
              run.log({"val/dice": (score := dice())}, step=step)
              print(f"Step {step}: Dice {score:.3f}", flush=True)
      run.diagnose(train_loader, val_loader, samples=128, progress=False)
      run.save()
"examples/unet/unet.py": |
  """A U-Net as people usually write one, with batch norm."""

  import torch
  from torch import nn


  def block(inputs, outputs):
      return nn.Sequential(
          *(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()),
          *(nn.Conv2d(outputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()),
      )


  class UNet(nn.Module):
      """From grey images to a logit for each pixel."""

      def __init__(self, width=8):
          super().__init__()
          self.down = nn.ModuleList([block(1, width), block(width, 2 * width)])
          self.bottom = block(2 * width, 4 * width)
          self.up = nn.ModuleList([block(6 * width, 2 * width), block(3 * width, width)])
          self.head = nn.Conv2d(width, 1, 1)

      def forward(self, x):
          skips = []
          for down in self.down:
              skips.append(down(x))
              x = nn.functional.max_pool2d(skips[-1], 2)
          x = self.bottom(x)
          for up in self.up:
              x = up(torch.cat([nn.functional.interpolate(x, scale_factor=2), skips.pop()], 1))
          return self.head(x)
