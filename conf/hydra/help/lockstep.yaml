app_name: Lockstep
header: Lockstep runs one experiment on any layout, and gives the same weights, bit for bit.
footer: Use --hydra-help for Hydra's own flags, such as --cfg job and --config-dir.
template: |
  ${hydra.help.header}

  == Examples ==
  lockstep                                    train the default experiment
  lockstep strategy=ddp trainer.nodes=3       the same fingerprint, on 3 replicas
  lockstep strategy=fsdp trainer.nodes=3      the same again, each replica with a part of the model
  lockstep data=mnist model=cnn optimizer=adam
  lockstep -m optimizer.lr=0.01,0.1 seed=0,1  a sweep
  lockstep resume=RUN_FOLDER                  continue a run, on any layout
  lockstep debug=smoke                        a few batches of each phase

  == Commands ==
  lockstep plan [overrides]                   show the batch arithmetic, without training
  lockstep verify [overrides]                 train a few steps on several layouts, and compare the bits
  lockstep compare FOLDER...                  say whether runs differ, and why
  lockstep evaluate RUN_FOLDER [overrides]    score saved weights, and write predictions
  lockstep doctor [overrides]                 check devices, versions and links
  lockstep runs [FOLDER...]                   list, filter and sort runs
  lockstep rerun RUN_FOLDER [overrides]       train a stored experiment anew, and check its fingerprint
  lockstep export RUN_FOLDER OUT              write the model for transformers, peft or safetensors

  python -m runner is the same as lockstep. For tab completion: eval "$$(lockstep -sc install=bash)"

  == Choices (group=option) ==
  $APP_CONFIG_GROUPS
  == Settings (key=value) ==
  $CONFIG
  ${hydra.help.footer}
