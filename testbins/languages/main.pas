{ Raises through a frame that has a string to release. }
program Main;
{$mode objfpc}{$H+}
uses SysUtils;

function Work(Round, Failing: Integer): Integer;
var Text: string;
begin
  Text := IntToStr(Round);
  try
    if Round = Failing then raise Exception.Create('round ' + Text);
  finally
    Result := Length(Text);
  end;
end;

var Round, Sum: Integer;
begin
  Sum := 0;
  for Round := 1 to 20000 do
    try
      Sum := Sum + Work(Round, 500 * ParamCount);
    except
      on Error: Exception do WriteLn(Error.Message);
    end;
  WriteLn(Sum);
end.
