from pandfog_cli.main import main

main()
