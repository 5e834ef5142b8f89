# What the three stages share. Each row of sums/ has a prompt, its answer, and a right and a wrong reply.

pool local { devices_per_node = 1 }

data holdout: prompts { path = "sums", split = "test", batch = all, max_tokens = 32 }

role rollout: generator { model = smol, pool = local, max_new_tokens = 6 }
role judge: reward { rule = regex, args { pattern = "^\D*(\d+)" } }
