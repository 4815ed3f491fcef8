_target_: runner.plugins.models.huggingface.HuggingFace
name: ???  # A model on the Hugging Face Hub, or a folder that save_pretrained wrote.
max_tokens: null  # A classifier cuts longer texts. By default, all that the model can read.
freeze: []  # Parts that keep their weights, such as [distilbert.embeddings].
