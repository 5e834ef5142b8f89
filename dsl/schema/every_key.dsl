# Sets every key of the language once. `distrl explain KEY` takes its examples from here.

experiment demo {
  steps = 500
  seed = 7
  restarts = 3
  timeout = 1h
  checkpoint { every = 20, keep = 3, keep_best = "accuracy", final = false, allow_changed_data = true }
  log { samples = 8, tensorboard = true, wandb = "my-team/my-project", wandb_name = "first" }
}

model moe {
  source = "Qwen/Qwen3-30B-A3B"
  tokenizer = "./tokenizer"
  chat_template = "template.jinja"
  chat_template_kwargs { enable_thinking = false }
  dtype = bf16
  family = qwen3_moe, layers = 48, hidden = 2048, ffn = 768, experts = 128, top_k = 8
  heads = 32, kv_heads = 4, head_size = 128, vocab = 151_936, context = 8192, tied = false
}

cluster { nodes = 5, devices_per_node = 8, cpus_per_node = 96, memory_per_node = 1TiB }

pool main {
  nodes = 4
  devices_per_node = 8
  device = h100
  memory = 72GiB
  cpus_per_device = 4
  labels { site = "cloud" }
  share = process
  speeds {
    flops = 800TFLOPS, memory_bandwidth = 3TBps
    node_bandwidth = 300GBps, network_bandwidth = 400Gbps, network_latency = 5us
  }
}
pool onsite { devices_per_node = 2 }

data questions: prompts {
  path = ["math.parquet", "code.jsonl"]
  batch = 256
  max_tokens = 1024
  overlong = drop
  shuffle = false
  stays_on = onsite
  checkpoint_folder = "/onsite/checkpoints"
  columns { prompt = "question" }
  split = "train"
  subset = "main"
  chat_template = "template.jinja"
  chat_template_kwargs { enable_thinking = false }
}
data mixture: prompts {
  batch = 256
  max_tokens = 1024
  source math {
    path = "hf://datasets/openai/gsm8k"
    split = "train"
    subset = "main"
    columns { prompt = "question" }
    chat_template_kwargs { enable_thinking = false }
    weight = 3
    rewards = [grader]
  }
}

role actor: policy {
  model = moe
  pool = main[0:16]
  parallel { dp = 2, tp = 2, pp = 2, vpp = 2, cp = 2, ep = 8, expert_tp = 1, layers = [11, 12, 12, 11] }
  env { NCCL_DEBUG = "INFO" }
  park = [weights, optimizer]
  megatron { moe_permute_fusion = true }
  micro_batch = 2
  optimizer {
    kind = adamw
    lr = 1e-6, betas = [0.9, 0.95], eps = 1e-15, weight_decay = 0.1
    clip = 0.5, warmup = 10, schedule = cosine, min_lr = 1e-7
  }
  recompute = selective
  offload = [optimizer]
  overlap_grad_reduce = false
  distributed_optimizer = true
  edge { pool = onsite, first_layers = 1, last_layers = 1, tp = 2, dp = 1, latency = 20ms, bandwidth = 10Gbps }
  lora { rank = 16, alpha = 32, targets = ["q_proj", "v_proj"] }
  replay_routing = true
}
role anchor: reference { model = moe, pool = main, micro_tokens = 8192, park = [weights] }
role rollout: generator {
  model = moe
  pool = main
  max_new_tokens = 2048
  min_new_tokens = 1
  temperature = 0.8
  top_p = 0.95
  top_k = 50
  stop = ["</answer>"]
  cache_tokens = 500_000
  engine = vllm
  vllm { enforce_eager = true }
}
role judge: reward { function = "rewards.py:score", workers = 8, timeout = 30s, retries = 2, fallback = 0 }
role grader: reward { rule = regex, args { pattern = "#### (\d+)" } }
role jury: reward { judge = rollout, rubric = "rubric.txt" }
role desk: environment {
  tools = ["tools.py:search"]
  mcp = ["http://127.0.0.1:8000/mcp"]
  class = "games.py:Guess"
  max_turns = 8
  max_tokens = 8192
  concurrency = 256
  args { level = 2 }
  workers = 2
  timeout = 30s
  retries = 1
  fallback = 0
}
role coder: environment { agent = "agents.py:solve", max_turns = 50, max_tokens = 32_768 }
role tool: worker {
  class = "workers.py:Tool"
  pool = main
  args { rows = 10 }
  method measure { dispatch = split_reduce, returns = metrics }
}

health { tolerance = 10%, every = 50, on_slow = stop }
