from fgvc_train.cli import main

main()
