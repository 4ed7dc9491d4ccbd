# export LLM_KEY=...; zoo-spark-serving score conf/score-llm.yaml
# Sorts support tickets with a language model. docs/guides/llm.md describes the limits, and what is paid for.
version: 1

endpoint: http://localhost:8000/v1   # any server with OpenAI's protocol
model: llama3                        # the model's name on that server
api_key_env: LLM_KEY                 # the variable that holds the key; leave it out if the server needs none

system: Say which team should handle this support ticket.
prompt: |-
  Subject: {subject}

  {body}
output_type: [billing, bug, other]   # or Spark DDL, such as "team string, urgent boolean"
params: {max_tokens: 20}

input: data/tickets.csv
output: out/tickets.parquet
key: id                              # resume after a stop, and pay only for new and changed rows

requests_per_minute: 500
max_total_tokens: 2000000            # the job stops before it would use more
# cache: answers                     # keep answers for other jobs too
