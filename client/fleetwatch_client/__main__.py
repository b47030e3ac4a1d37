from fleetwatch_client._cli import main

main()
