_target_: runner.plugins.models.huggingface.HuggingFace
name: ???  # A model on the Hugging Face Hub, or a folder that save_pretrained wrote.
revision: null  # A branch, tag or commit on the Hub.
max_tokens: null  # A classifier cuts longer texts. By default, all that the model can read.
freeze: []  # Parts that keep their weights, such as [distilbert.embeddings].
balancing_loss: true  # Add that of a mixture of experts, if its config asks for one.
lora:
  r: 0  # The rank of the adapters that train in place of the weights; 0 for none.
  alpha: 8  # An adapter's output is scaled by alpha / r.
  dropout: 0.0
  target_modules: null  # Such as [q_proj,v_proj] or all-linear. By default, peft's choice for the architecture.
