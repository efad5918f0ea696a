"""TFLite files: `importer` decodes one, `running` runs it on LiteRT, and `writing` makes one."""
