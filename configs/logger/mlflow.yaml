kind: mlflow
experiment: detfit
tracking_uri: ${oc.env:MLFLOW_TRACKING_URI,null}   # null: mlflow.db beside the run folder
