from dsjax.cli.main import main

main()
