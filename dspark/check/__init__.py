"""`dspark check`: what the plug-ins will do with a checkpoint. Needs no GPU and no engine."""
