from keelrl.cli.app import main

main()
