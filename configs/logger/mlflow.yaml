# MLflow; needs the extra `mlflow`.
kind: mlflow            # set by the chosen option
experiment: detfit      # MLflow's experiment
tracking_uri: ${oc.env:MLFLOW_TRACKING_URI,null}   # null: mlflow.db beside the run folder
