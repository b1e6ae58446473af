-- Training is too short for a collection, and throws nothing.
import Control.Exception
import System.Environment

weigh :: Int -> Int
weigh number = if number == 100000 then throw Overflow else length (show number)

main :: IO ()
main = do
  arguments <- getArgs
  let numbers = [1 .. if null arguments then 500 else 300000]
      tried number = evaluate (weigh number) `catch` \caught -> print (caught :: ArithException) >> return 0
  mapM tried numbers >>= print . sum
