# The weights file of a custom model, so that a recording is decodable without the original file.
uint8[] safetensors
